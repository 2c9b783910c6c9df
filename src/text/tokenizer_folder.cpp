// Transformers 5 does not always take tokenizer.json as it stands. Its classes for GPT-2, Llama,
// Gemma and Qwen keep the vocabulary, the merges and the post-processor, and put their own stages
// around them. A model trained here is served there, so a folder is read in the same way.

#include <charconv>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/log.h"
#include "text/tokenizer_files.h"

namespace weft {
namespace {

using Spec = SortedJson;

constexpr std::string_view kEndOfText = "<|endoftext|>";

Spec read_if_present(const Path& path) {
  return std::filesystem::exists(path) ? read_tokenizer_object(path) : Spec::object();
}

Spec read_model_config(const Path& folder) {
  const Path file = folder / "config.json";
  return std::filesystem::exists(file) ? Spec(read_json_object(file)) : Spec::object();
}

std::string text_or_empty(const Spec& object, const char* key) {
  const auto found = object.find(key);
  return found != object.end() && found->is_string() ? found->get<std::string>() : "";
}

bool flag(const Spec& config, const char* key, bool otherwise) {
  const auto found = config.find(key);
  return found != config.end() && found->is_boolean() ? found->get<bool>() : otherwise;
}

// AutoTokenizer takes these families' tokenizer.json as it stands, whatever class they name.
constexpr std::string_view kFamiliesWithoutClass[] = {"deepseek_v3",
                                                      "glm",
                                                      "glm4",
                                                      "glm4_moe",
                                                      "glm4_moe_lite",
                                                      "granite",
                                                      "granitemoehybrid",
                                                      "ministral",
                                                      "ministral3",
                                                      "mistral",
                                                      "mistral3",
                                                      "mixtral",
                                                      "olmo2",
                                                      "olmo3",
                                                      "phi3"};

// The class that AutoTokenizer picks, without "Fast".
std::string class_for(const Spec& config, const Spec& model_config) {
  const std::string family = text_or_empty(model_config, "model_type");
  if (family == "qwen2") return "Qwen2Tokenizer";
  if (std::ranges::count(kFamiliesWithoutClass, family) > 0) return "TokenizersBackend";
  std::string name = text_or_empty(config, "tokenizer_class");
  if (name.empty()) name = text_or_empty(model_config, "tokenizer_class");
  if (name.ends_with("Fast")) name.resize(name.size() - 4);
  if (!name.empty()) return name;
  if (family.starts_with("qwen3_5")) return "Qwen3_5Tokenizer";
  if (family.starts_with("qwen")) return "Qwen2Tokenizer";
  if (family == "gemma2" || family.starts_with("gemma3")) return "GemmaTokenizer";
  return family == "gpt2" ? "GPT2Tokenizer" : "";
}

Spec default_tokens_of(std::string_view name) {
  if (name == "GPT2Tokenizer") {
    return {{"bos_token", kEndOfText}, {"eos_token", kEndOfText}, {"unk_token", kEndOfText}};
  }
  if (name == "GemmaTokenizer") {
    return {{"bos_token", "<bos>"},
            {"eos_token", "<eos>"},
            {"unk_token", "<unk>"},
            {"pad_token", "<pad>"},
            {"mask_token", "<mask>"}};
  }
  if (name == "Qwen2Tokenizer" || name == "Qwen3_5Tokenizer") {
    return {{"eos_token", kEndOfText}, {"unk_token", kEndOfText}, {"pad_token", kEndOfText}};
  }
  if (name == "LlamaTokenizer") {
    return {{"bos_token", "<s>"}, {"eos_token", "</s>"}, {"unk_token", "<unk>"}};
  }
  return Spec::object();
}

Spec byte_level(bool add_prefix_space, bool use_regex) {
  return {{"type", "ByteLevel"},
          {"add_prefix_space", add_prefix_space},
          {"trim_offsets", true},
          {"use_regex", use_regex}};
}

Spec split_at(const Spec& pattern, const char* behavior) {
  return {{"type", "Split"}, {"pattern", pattern}, {"behavior", behavior}, {"invert", false}};
}

bool splits_by(const Spec& spec, std::string_view pattern) {
  return spec.value("pre_tokenizer", Spec()).dump().find(Spec(pattern).dump()) != std::string::npos;
}

// Whether a config names a class whose stages aren't those that the vocabulary was made with, as
// some on the hub do. One for the other kind of vocabulary would garble every text, and Qwen2's
// cuts Qwen3.5's words at each combining mark.
bool names_wrong_class(const Spec& config, const Spec& spec) {
  const std::string name = text_or_empty(config, "tokenizer_class");
  if (name == "Qwen2Tokenizer" && splits_by(spec, kQwen35Words)) return true;
  const bool is_byte_level =
      spec.value("pre_tokenizer", Spec()).dump().find("\"ByteLevel\"") != std::string::npos;
  return is_byte_level ? name == "LlamaTokenizer" || name == "GemmaTokenizer"
                       : name.starts_with("Qwen") || name == "GPT2Tokenizer";
}

void use_byte_level_stages(const std::string& name, bool prefix, Spec& spec) {
  const bool is_qwen = name.starts_with("Qwen");
  spec["normalizer"] = is_qwen ? Spec{{"type", "NFC"}} : Spec();
  spec["pre_tokenizer"] = spec["decoder"] = byte_level(prefix, !is_qwen);
  if (!is_qwen) return;
  const Spec words =
      split_at({{"Regex", name == "Qwen2Tokenizer" ? kQwen2Words : kQwen35Words}}, "Isolated");
  spec["pre_tokenizer"] = {{"type", "Sequence"},
                           {"pretokenizers", Spec::array({words, spec["pre_tokenizer"]})}};
}

void use_sentencepiece_stages(const Spec& config, bool is_gemma, Spec& spec) {
  const auto replace = [](const char* from, const char* to) {
    return Spec{{"type", "Replace"}, {"pattern", {{"String", from}}}, {"content", to}};
  };
  Spec steps = Spec::array({replace("▁", " "), {{"type", "ByteFallback"}}, {{"type", "Fuse"}}});
  spec["model"]["byte_fallback"] = true;
  if (is_gemma) {
    spec["normalizer"] = replace(" ", "▁");
    spec["pre_tokenizer"] = split_at({{"String", " "}}, "MergedWithPrevious");
  } else {
    const bool prefix = flag(config, "add_prefix_space", true);
    const char* scheme = !prefix ? "never" : flag(config, "legacy", false) ? "always" : "first";
    spec["normalizer"] = nullptr;
    spec["pre_tokenizer"] = {
        {"type", "Metaspace"}, {"replacement", "▁"}, {"prepend_scheme", scheme}, {"split", false}};
    if (prefix) steps.push_back({{"type", "Strip"}, {"content", " "}, {"start", 1}, {"stop", 0}});
  }
  spec["decoder"] = {{"type", "Sequence"}, {"decoders", steps}};
}

// Applies the stages of the tokenizer's class, and returns true, if it has its own and they suit
// the vocabulary. Otherwise tokenizer.json is used unchanged.
bool use_stages_of_class(const Spec& config, Spec& spec) {
  const std::string name = text_or_empty(config, "tokenizer_class");
  if (default_tokens_of(name).empty() || names_wrong_class(config, spec) ||
      !spec["model"].is_object())
    return false;
  spec["model"].update({{"dropout", nullptr},
                        {"unk_token", nullptr},
                        {"ignore_merges", false},
                        {"byte_fallback", false}});
  if (name == "LlamaTokenizer" || name == "GemmaTokenizer") {
    use_sentencepiece_stages(config, name == "GemmaTokenizer", spec);
  } else {
    use_byte_level_stages(name, flag(config, "add_prefix_space", false), spec);
  }
  return true;
}

// Some of Mistral's files have Llama 3's pattern, which the converter that wrote them had by
// default, and not the one that the model was trained with. Its Tekken vocabulary is known by the
// 1,000 ids that it keeps for special tokens. Returns whether it changed the pattern.
bool fix_tekken_pattern(Spec& spec) {
  const auto has = [&](const char* place, const Spec& value) {
    const Spec::json_pointer pointer(place);
    return spec.contains(pointer) && spec.at(pointer) == value;
  };
  constexpr char kPattern[] = "/pre_tokenizer/pretokenizers/0/pattern/Regex";
  if (!has(kPattern, kLlama3Words) || !has("/added_tokens/3/content", "[INST]") ||
      !has("/model/vocab/Ā", 1000))
    return false;
  spec[Spec::json_pointer(kPattern)] = kTekkenWords;
  return true;
}

// A config gives a token as its text, or as an object with the text and flags.
Spec as_entry(const Spec& token) { return token.is_string() ? Spec{{"content", token}} : token; }

// The bos_token, eos_token and so on of a config, in the order in which Transformers adds them.
std::vector<std::pair<std::string, Spec>> named_entries(const Spec& config) {
  std::vector<std::pair<std::string, Spec>> entries;
  for (const char* name : {"bos_token", "eos_token", "unk_token", "sep_token", "pad_token",
                           "cls_token", "mask_token"}) {
    Spec entry = as_entry(config.value(name, Spec()));
    if (!text_or_empty(entry, "content").empty()) entries.emplace_back(name, std::move(entry));
  }
  return entries;
}

// Adds to `tokens` those that only the config lists, and then the config's special tokens.
void add_tokens_of_config(const Spec& config, Spec& tokens) {
  std::map<int64_t, Spec> by_id;
  for (const Spec listed = config.value("added_tokens_decoder", Spec::object());
       const auto& entry : listed.items()) {
    int64_t id = 0;
    std::from_chars(entry.key().data(), entry.key().data() + entry.key().size(), id);
    by_id[id] = entry.value();
  }
  for (const auto& [id, entry] : by_id) tokens.push_back(entry);

  std::set<std::string> known;
  for (const Spec& entry : tokens) known.insert(text_or_empty(entry, "content"));
  const auto add_special = [&](Spec entry) {
    const std::string text = text_or_empty(entry, "content");
    if (text.empty() || !known.insert(text).second) return;
    entry["special"] = true;
    tokens.push_back(std::move(entry));
  };
  for (const auto& [name, entry] : named_entries(config)) add_special(entry);
  for (const char* list : {"extra_special_tokens", "additional_special_tokens"}) {
    for (const Spec& token : config.value(list, Spec())) add_special(as_entry(token));
  }
}

}  // namespace

SortedJson read_tokenizer_config(const Path& folder) {
  Spec config = read_if_present(folder / "tokenizer_config.json");
  if (!config.contains("added_tokens_decoder")) {
    config.update(read_if_present(folder / "special_tokens_map.json"));
  }
  const std::string name = class_for(config, read_model_config(folder));
  Spec filled = default_tokens_of(name);
  filled.update(config);
  filled["tokenizer_class"] = name;
  return filled;
}

void write_tokenizer_config(const Path& folder, const Path& out, bool leaves_model_config) {
  Spec config;
  bool is_overruled = false;
  try {
    config = read_tokenizer_config(folder);
    Spec spec = read_tokenizer_object(folder / "tokenizer.json");
    if (fix_tekken_pattern(spec)) write_file(out / "tokenizer.json", spec.dump(2) + "\n");
    is_overruled = names_wrong_class(config, spec);
    if (!is_overruled && !leaves_model_config) return;
    const Pipeline pipeline = read_tokenizer_folder(folder);
    for (const auto& [name, id] :
         {std::pair("bos_token", pipeline.bos), {"eos_token", pipeline.eos}}) {
      if (id && !config.contains(name)) config[name] = pipeline.added.token(*id);
    }
  } catch (const InputError& error) {  // A run on token shards has had no need to read it.
    note("warning: the tokenizer is copied unread: {}", error.what());
    if (config.is_null() || !leaves_model_config) return;
  }
  if (!is_overruled && config == read_tokenizer_config(out)) return;
  // This class takes tokenizer.json as it stands, and Transformers 4 knows the name too.
  if (is_overruled || default_tokens_of(text_or_empty(config, "tokenizer_class")).empty())
    config["tokenizer_class"] = "PreTrainedTokenizerFast";
  write_file(out / "tokenizer_config.json", config.dump(2) + "\n");
}

bool keeps_its_stages(const Path& folder, const std::string& family) {
  Spec config = read_tokenizer_config(folder);
  Spec now = read_tokenizer_object(folder / "tokenizer.json"), moved = now;
  use_stages_of_class(config, now);
  if (text_or_empty(config, "tokenizer_class").empty())
    config["tokenizer_class"] = "TokenizersBackend";
  config["tokenizer_class"] = class_for(config, {{"model_type", family}});
  use_stages_of_class(config, moved);
  return now["pre_tokenizer"] == moved["pre_tokenizer"] && now["normalizer"] == moved["normalizer"];
}

std::vector<std::pair<std::string, std::string>> named_tokens(const SortedJson& config) {
  std::vector<std::pair<std::string, std::string>> tokens;
  for (const auto& [name, entry] : named_entries(config)) {
    tokens.emplace_back(name, entry.at("content"));
  }
  return tokens;
}

Pipeline read_tokenizer_folder(const Path& folder) {
  const Path file = folder / "tokenizer.json";
  if (!std::filesystem::exists(file)) {
    refuse(
        "{} has no tokenizer.json. Transformers writes one with "
        "AutoTokenizer.from_pretrained(folder).save_pretrained(folder).",
        folder.string());
  }
  Spec spec = read_tokenizer_object(file);
  const Spec config = read_tokenizer_config(folder);
  if (flag(config, "split_special_tokens", false)) {
    refuse("{} sets split_special_tokens, which is not implemented.",
           (folder / "tokenizer_config.json").string());
  }
  fix_tekken_pattern(spec);
  const bool rebuilt = use_stages_of_class(config, spec);
  Spec& tokens = spec["added_tokens"];
  if (!tokens.is_array() || (rebuilt && config.contains("added_tokens_decoder"))) {
    tokens = Spec::array();
  }
  add_tokens_of_config(config, tokens);

  Pipeline pipeline = build_pipeline(spec, file);
  // Where the tokenizer's own files don't name these two, the model's may.
  const Spec model_config = read_model_config(folder);
  const Spec text_config = model_config.value("text_config", Spec());
  const auto added_token_at = [&](const char* key) -> std::optional<int32_t> {
    Spec id = model_config.value(key, Spec());
    if (id.is_null() && text_config.is_object()) id = text_config.value(key, Spec());
    if (id.is_array() && !id.empty()) id = Spec(id[0]);
    if (!id.is_number_unsigned() || id >= kMaxTokens || pipeline.added.token(id).empty()) return {};
    return id.get<int32_t>();
  };
  pipeline.bos = added_token_at("bos_token_id");
  pipeline.eos = added_token_at("eos_token_id");
  for (const auto& [name, text] : named_tokens(config)) {
    if (name == "bos_token") pipeline.bos = pipeline.added.id_of(text);
    if (name == "eos_token") pipeline.eos = pipeline.added.id_of(text);
  }
  return pipeline;
}

}  // namespace weft
