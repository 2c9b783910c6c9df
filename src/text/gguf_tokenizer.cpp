// llama.cpp has three BPE tokenizers: "gpt2" for bytes, with a named way of splitting words;
// "llama" for SentencePiece's, which merges by the score of the result; and "gemma4", which takes
// SentencePiece's characters and merges them by rank, a line at a time.

#include "text/gguf_tokenizer.h"

#include <algorithm>
#include <set>

#include "core/error.h"
#include "core/log.h"
#include "text/chat_template.h"
#include "text/conversation.h"
#include "text/template_source.h"
#include "text/tokenizer_files.h"

namespace weft {
namespace {

enum TokenType : uint8_t { kNormal = 1, kUnknown, kControl, kUserDefined, kUnused, kByte };

[[noreturn]] void refuse_tokenizer(const Pipeline& pipeline, std::string_view why) {
  refuse("{} {}, so llama.cpp would give other token ids. Use --format hf.", pipeline.source, why);
}

// A step's pattern, if its matches become words. Files spell line ends in either of two ways.
std::string pattern_of(const PreTokenizer::Step& step) {
  using Split = PreTokenizer::Split;
  const Split* split = std::get_if<Split>(&step);
  if (split == nullptr) return "";
  const std::string& source = split->pattern.source();
  // These patterns match all of any text, so to keep only the matches is to keep everything.
  const bool keeps_matches = split->behavior == Split::kRemoved && split->invert &&
                             (source == kLlama3Words || source == kO200kWords);
  if (split->behavior != Split::kIsolated && !keeps_matches) return "";
  std::string spelled;
  for (const char c : source)
    spelled += c == '\r' ? R"(\r)" : c == '\n' ? R"(\n)" : std::string(1, c);
  return spelled;
}

std::string name_of_splitting(const Pipeline& pipeline) {
  constexpr std::string_view kDeepSeekWords =
      R"([!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+)"
      R"(| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+)";
  const std::pair<const char*, std::vector<std::string_view>> known[] = {
      {"gpt-2", {kGpt2Words}},
      {"smollm", {kDigit, kGpt2Words}},
      {"qwen2", {kQwen2Words}},
      {"qwen35", {kQwen35Words}},
      {pipeline.model.options().ignore_merges ? "llama-bpe" : "dbrx", {kLlama3Words}},
      {"tekken", {kTekkenWords}},
      {"gpt-4o", {kO200kWords}},
      {"deepseek-v3", {R"(\p{N}{1,3})", "[一-龥぀-ゟ゠-ヿ]+", kDeepSeekWords}}};
  for (const auto& [name, patterns] : known) {
    if (std::ranges::equal(pipeline.pre_tokenizer.steps, patterns, {}, pattern_of)) return name;
  }
  refuse_tokenizer(
      pipeline, "splits words unlike GPT-2, SmolLM, Qwen, Llama 3, Tekken, gpt-oss and DeepSeek");
}

std::vector<std::string> spelled_merges(const Pipeline& pipeline) {
  std::vector<std::string> merges;
  for (const auto& [left, right] : pipeline.model.merges())
    merges.push_back(fmt::format("{} {}", left, right));
  return merges;
}

GgufMetadata describe_byte_level(const Pipeline& pipeline) {
  return {{"tokenizer.ggml.model", std::string("gpt2")},
          {"tokenizer.ggml.pre", name_of_splitting(pipeline)},
          {"tokenizer.ggml.merges", spelled_merges(pipeline)}};
}

GgufMetadata describe_sentencepiece(const Pipeline& pipeline, int64_t vocab) {
  const std::vector<Bpe::Pair> merges = pipeline.model.merges();
  std::vector<float> scores(vocab, -static_cast<float>(merges.size()));
  for (int64_t rank = 0; rank < std::ssize(merges); ++rank) {
    const auto& [left, right] = merges[rank];
    float& score = scores[*pipeline.model.vocabulary().id_of(std::string(left).append(right))];
    score = std::max(score, -static_cast<float>(rank));
  }
  return {{"tokenizer.ggml.model", std::string("llama")},
          {"tokenizer.ggml.scores", std::move(scores)}};
}

// Where a SentencePiece tokenizer puts a space mark of its own. llama.cpp puts one in all these
// places or in none.
struct SpaceMarks {
  bool at_start = false;
  bool after_added_token = false;
  bool before_space = false;  // Even where the text has a space there.

  explicit SpaceMarks(const Tokenizer& tokenizer) {
    const auto has_mark = [&](const std::string& text) {
      return std::ranges::any_of(tokenizer.encode(text), [&](int32_t id) {
        return !tokenizer.is_added(id) && tokenizer.token(id).starts_with("▁");
      });
    };
    at_start = has_mark("a");
    after_added_token =
        tokenizer.eos() && has_mark(std::string(tokenizer.token(*tokenizer.eos())) + "a");
    before_space = tokenizer.encode(" a") != tokenizer.encode("a");
  }

  bool are_everywhere() const { return at_start && after_added_token && before_space; }
};

// A template that writes the spaces that the tokenizer would add to the output of `source`. It cuts
// that output at the added tokens, so that every second piece is text.
std::string with_space_marks(const std::string& source, const std::set<std::string>& tokens,
                             const SpaceMarks& marks) {
  std::string cut = "weft_chat";
  for (const std::string& token : tokens)
    cut += fmt::format(".replace({}, {})", to_json_line(token), to_json_line("␟" + token + "␟"));
  return fmt::format(
      "{{% set weft_chat %}}\n{}{{% endset %}}\n"
      "{{%- for piece in {}.split('␟') %}}\n"
      "  {{{{- ' ' if {} and piece{} else '' }}}}{{{{ piece }}}}\n"
      "{{%- endfor %}}",
      embeddable(source), cut, marks.after_added_token ? "loop.index0 % 2 == 0" : "loop.first",
      marks.before_space ? "" : " and not piece.startswith(' ')");
}

// The ids of a short trial conversation. Empty if the template rejects it.
std::vector<int32_t> trial_prompt(const ChatTemplate& chat, const Json& arguments = {}) {
  const Json user = {{"role", "user"}, {"content", "a"}};
  const Json reply = {{"role", "assistant"}, {"content", "b"}};
  try {
    return chat.prompt({.messages = Json::array({user, reply, user}), .arguments = arguments});
  } catch (const InputError&) {
    return {};
  }
}

// llama.cpp's "gemma4" always begins with BOS, adds no space mark, and merges nothing across the
// start or the end of a run of newlines.
bool is_like_gemma(const Pipeline& pipeline, const Tokenizer& tokenizer, const ChatTemplate& chat) {
  const std::vector<int32_t> start = chat.is_default() ? pipeline.prefix : trial_prompt(chat);
  if (start.empty() || start[0] != pipeline.bos || SpaceMarks(tokenizer).at_start) return false;
  return std::ranges::all_of(pipeline.model.merges(), [](const Bpe::Pair& merge) {
    return merge.first.ends_with('\n') == merge.second.starts_with('\n');
  });
}

GgufMetadata describe_merging(const Pipeline& pipeline, const Tokenizer& tokenizer,
                              const ChatTemplate& chat, int64_t vocab) {
  if (pipeline.model.options().byte_level) return describe_byte_level(pipeline);
  if (!pipeline.model.options().byte_fallback)
    refuse_tokenizer(pipeline, "has neither byte-level tokens nor byte fallback");
  if (!is_like_gemma(pipeline, tokenizer, chat)) return describe_sentencepiece(pipeline, vocab);
  return {{"tokenizer.ggml.model", std::string("gemma4")},
          {"tokenizer.ggml.merges", spelled_merges(pipeline)}};
}

// Whether the added tokens take the whitespace after them just as Phi-3's do: all but three.
bool strips_like_phi3(const Tokenizer& tokenizer) {
  const std::set<std::optional<int32_t>> others = {tokenizer.id_of("<unk>"), tokenizer.id_of("<s>"),
                                                   tokenizer.id_of("<|endoftext|>")};
  if (others.contains(std::nullopt) || !tokenizer.id_of("</s>")) return false;
  for (int32_t id = 0; id < tokenizer.size(); ++id) {
    if (!tokenizer.is_added(id)) continue;
    const std::string token(tokenizer.token(id));
    const bool strips = tokenizer.encode(token + "\n") == tokenizer.encode(token);
    if (strips == others.contains(id)) return false;
  }
  return true;
}

// llama-server sets two variables that Transformers leaves to the template, which would override
// what a model was trained with.
std::string without_server_defaults(const ChatTemplate& chat) {
  const std::string source = chat.source();
  std::string preamble;
  if (source.find("date_string") != std::string::npos) {
    preamble +=
        "{%- if date_string is defined and date_string == strftime_now('%d %b %Y') %}"
        "{%- set date_string = weft_undefined %}{%- endif %}\n";
  }
  const Json off = {{"enable_thinking", false}};
  if (source.find(defaults_preamble(off)) != std::string::npos &&
      trial_prompt(chat) == trial_prompt(chat, off))
    preamble += "{%- set enable_thinking = false %}\n";
  return preamble + source;
}

// Transformers adds BOS and the first space mark to a plain prompt, and leaves them to the template
// in a chat. llama.cpp has one setting for both, so a model with a template is set for chats.
void describe_prompts(const Pipeline& pipeline, const Tokenizer& tokenizer,
                      const ChatTemplate& chat, GgufMetadata& metadata) {
  const bool has_template = !chat.is_default();
  const std::vector<int32_t> trial = has_template ? trial_prompt(chat) : std::vector<int32_t>();
  std::string source = without_server_defaults(chat), plain_start;

  const bool adds_bos =
      !pipeline.prefix.empty() && (trial.empty() || trial[0] == pipeline.prefix[0]);
  for (size_t i = adds_bos ? 1 : 0; i < pipeline.prefix.size(); ++i)
    plain_start += tokenizer.token(pipeline.prefix[i]);
  metadata["tokenizer.ggml.add_bos_token"] = adds_bos;
  metadata["tokenizer.ggml.add_eos_token"] = !pipeline.suffix.empty() && !has_template;

  if (!pipeline.model.options().byte_level) {
    const SpaceMarks marks(tokenizer);
    const bool adds_marks = marks.at_start && (trial.empty() || marks.are_everywhere());
    metadata["tokenizer.ggml.add_space_prefix"] = adds_marks;
    if (marks.at_start && !adds_marks) {
      plain_start += " ";
      std::set<std::string> tokens;
      for (const std::vector<int32_t>& ids : {trial, tokenizer.encode(source)}) {
        for (const int32_t id : ids) {
          if (tokenizer.is_added(id)) tokens.emplace(tokenizer.token(id));
        }
      }
      if (marks.after_added_token || !tokenizer.is_added(trial[0]))
        source = with_space_marks(source, tokens, marks);
    }
  }
  if (has_template) metadata["tokenizer.chat_template"] = source;
  if (!plain_start.empty()) {
    note("The file is set for chats. In llama.cpp, begin a plain prompt with {}.",
         to_json_line(plain_start));
  }
}

// llama.cpp stops at the tokens that have these roles. The last three are for fill-in-the-middle,
// which needs other tokens too, so they do nothing else here.
void describe_ends(const Pipeline& pipeline, const std::vector<int32_t>& ends,
                   GgufMetadata& metadata) {
  constexpr std::string_view kRoles[] = {"eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep"};
  std::set<int32_t> named;
  for (const int32_t id : ends) {
    if (!named.insert(id).second) continue;
    if (named.size() > std::size(kRoles)) {
      refuse(
          "the model of {} has more than {} end tokens, and llama.cpp would run past the rest. "
          "Shorten eos_token_id in generation_config.json.",
          pipeline.source, std::size(kRoles));
    }
    metadata[fmt::format("tokenizer.ggml.{}_token_id", kRoles[named.size() - 1])] =
        static_cast<uint32_t>(id);
  }
}

TokenType type_of(int32_t id, const Pipeline& pipeline, const Tokenizer& tokenizer,
                  bool is_marker) {
  // llama.cpp would cut a token at a NUL, and then refuse it as a duplicate.
  const std::string_view token = tokenizer.token(id);
  if (token.empty() || token.find('\0') != std::string_view::npos) return kUnused;
  if (id == pipeline.model.options().unknown) return kUnknown;
  if (!pipeline.model.options().byte_level && byte_of_fallback_token(token)) return kByte;
  // llama.cpp leaves control tokens out of a reply, and a model may have learned to say any other.
  if (tokenizer.is_special(id) && is_marker) return kControl;
  // Gemma's runs of spaces are added tokens too, whose marks llama.cpp would show as they are.
  const bool is_spaces = !pipeline.model.options().byte_level && token.starts_with("▁▁") &&
                         pipeline.model.vocabulary().id_of(token) == id;
  return pipeline.added.token(id).empty() || is_spaces ? kNormal : kUserDefined;
}

}  // namespace

GgufMetadata gguf_tokenizer(const Path& folder, int64_t vocab,
                            const std::vector<int32_t>& end_tokens) {
  const Pipeline pipeline = read_tokenizer_folder(folder);
  const Tokenizer tokenizer = Tokenizer::load(folder);
  if (tokenizer.size() > vocab) {
    refuse("{} has {} tokens, and the model only {}. The two don't belong together.",
           pipeline.source, tokenizer.size(), vocab);
  }
  const ChatTemplate chat = ChatTemplate::load(folder, tokenizer);
  GgufMetadata metadata = describe_merging(pipeline, tokenizer, chat, vocab);
  // llama.cpp goes by this word in the model's name, so no other model is given a name.
  if (strips_like_phi3(tokenizer)) metadata["general.name"] = std::string("phi3");
  std::vector<std::string> tokens;
  std::vector<int32_t> types;
  for (int32_t id = 0; id < vocab; ++id) {  // Every row needs a token, and no two may be alike.
    const bool is_marker = chat.is_marker(id) || std::ranges::count(end_tokens, id) > 0;
    types.push_back(type_of(id, pipeline, tokenizer, is_marker));
    tokens.push_back(types.back() == kUnused ? fmt::format("[PAD{}]", id)
                                             : std::string(tokenizer.token(id)));
  }
  metadata["tokenizer.ggml.tokens"] = std::move(tokens);
  metadata["tokenizer.ggml.token_type"] = std::move(types);

  describe_prompts(pipeline, tokenizer, chat, metadata);
  std::vector<int32_t> ends = chat.end_of_turn_ids();
  if (pipeline.eos) ends.insert(ends.begin(), *pipeline.eos);
  std::ranges::copy_if(end_tokens, std::back_inserter(ends),
                       [&](int32_t id) { return id < vocab; });
  describe_ends(pipeline, ends, metadata);

  const auto set_id = [&](const char* role, std::optional<int32_t> id) {
    if (id) metadata[fmt::format("tokenizer.ggml.{}_token_id", role)] = static_cast<uint32_t>(*id);
  };
  // Without one, llama.cpp would take an arbitrary token for it.
  const std::optional<int32_t> bos = pipeline.bos ? pipeline.bos : pipeline.eos;
  set_id("bos", pipeline.prefix.empty() ? bos : pipeline.prefix.front());
  set_id("unknown", pipeline.model.options().unknown);
  return metadata;
}

}  // namespace weft
