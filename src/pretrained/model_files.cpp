#include "pretrained/model_files.h"

#include <cstdlib>
#include <nlohmann/json.hpp>
#include <set>

#include "core/error.h"
#include "core/log.h"
#include "core/publish.h"
#include "model/decoder.h"
#include "model/wrappers.h"
#include "pretrained/checkpoint_files.h"
#include "pretrained/llmc.h"
#include "pretrained/peft.h"
#include "pretrained/quantizing.h"
#include "text/add_tokens.h"
#include "text/tokenizer.h"
#include "text/tokenizer_files.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

void read_generation_file(const Path& folder, ModelFiles& model) {
  if (!fs::exists(folder / kGenerationFile)) return;
  model.generation_file = folder / kGenerationFile;
  const Settings generation(model.generation_file);
  if (generation.has("eos_token_id")) model.config.end_tokens = generation.integers("eos_token_id");
}

// The folder's config.json, which is made to say whether the head is tied if it leaves that open.
Settings read_settings(const Path& folder) {
  Settings json(folder / kModelConfigFile);
  require_readable(quantization_of(json));
  if (!files_decide_tying(json)) return json;
  const auto tied_unless_among = [&](const auto& tensors) {
    const auto is_head = [](const auto& entry) { return entry.first.ends_with("lm_head.weight"); };
    return json.with({{"tie_word_embeddings", std::ranges::none_of(tensors, is_head)}});
  };
  if (fs::exists(folder / kWeightsFile))
    return tied_unless_among(read_safetensors(folder / kWeightsFile));
  if (fs::exists(folder / kWeightsIndexFile))
    return tied_unless_among(read_weights_index(folder / kWeightsIndexFile));
  return json;
}

// Quantized files may leave any matrix out, so they are asked, if they have been downloaded.
Quantization quantization_in_files(const ModelFiles& model) {
  const Settings json = quantization_of(model.settings);
  if (json.json().empty()) return {};
  const auto is_here = [&](const Path& file) { return fs::exists(model.path / file); };
  const std::vector<Path> files = weights_files_in(model.path);
  std::optional<RegionSource> stored;
  if (!files.empty() && std::ranges::all_of(files, is_here))
    stored = read_folder(model.path, model.settings, model.config).weights;
  const auto packings = std::make_shared<std::map<std::string, Packing>>();
  for (const Weight& weight : packable_weights(model.config)) {
    const std::string& name = weight.name;
    const Packing packing =
        stored ? stored->packing_of(name) : likely_packing(json, name.substr(0, name.rfind('.')));
    if (packing) packings->emplace(name, packing);
  }
  return {packings->empty() ? Packing() : packings->begin()->second, packings};
}

ModelFiles open_base(const std::string& name, const Path& path) {
  const bool is_folder = fs::is_directory(path);
  if (is_folder && !fs::exists(path / kModelConfigFile)) {
    refuse("{} has no {}, so it is not a model. {}", path.string(), kModelConfigFile,
           fs::exists(path / "checkpoints")
               ? "Its run is unfinished: give one of the folders in its checkpoints."
               : "Give a folder that Transformers or PEFT saved.");
  }
  const Settings settings = is_folder ? read_settings(path) : read_llmc_config(path);
  ModelFiles model{.name = fs::exists(name) ? fs::canonical(name).string() : name,
                   .path = path,
                   .settings = settings,
                   .config = read_config(settings),
                   .tokenizer_folder = is_folder ? path : fs::absolute(path).parent_path()};
  model.stored_vocab = model.config.vocab;
  model.stored_tied = model.config.tied;
  model.inheritance.layout = FileLayout::usual(model.config);
  model.config.quantization = model.stored_quantization = quantization_in_files(model);
  if (is_folder) read_generation_file(path, model);
  return model;
}

// As in Transformers, a folder that has a whole model beside its adapter is that adapter's base.
ModelFiles open_base_of(const Path& adapter, const std::string& named, Need need) {
  if (fs::exists(adapter / kModelConfigFile) &&
      (fs::exists(adapter / kWeightsFile) || fs::exists(adapter / kWeightsIndexFile)))
    return open_base(adapter, adapter);
  Path path;
  try {
    path = resolve_model(named, need);
  } catch (const InputError& error) {
    refuse("{}: `base_model_name_or_path`: {} If the base has moved, give it as --base.",
           (adapter / kAdapterConfigFile).string(), error.what());
  }
  finish_publishing(path);
  return open_base(named, path);
}

void attach(ModelFiles& model, const Path& folder, const Lora& lora) {
  model.lora = model.stored_lora = lora;
  model.adapter_folder = folder;
}

// Its weights are in `checkpoint`, or else in the folder.
ModelFiles open_adapter(const Path& folder, const RegionSource* checkpoint, Need need,
                        const std::string& base) {
  const Settings json(folder / kAdapterConfigFile);
  require_known_kind(json);
  ModelFiles model = base.empty() ? open_base_of(folder, base_of(json), need)
                                  : open_base(base, resolve_model(base, need));
  const AdapterContents contents =
      checkpoint != nullptr ? contents_of(*checkpoint) : contents_of(folder, model.config);
  attach(model, folder, read_lora(json, contents, model.config));
  model.base_was_given = !base.empty();
  model.known_base = read_known_base(folder);
  const Quantize rounding =
      model.known_base ? rounding_of_base(*model.known_base) : Quantize::kNone;
  if (rounding != Quantize::kNone) model.set_quantize(rounding);
  if (fs::exists(folder / "tokenizer.json")) model.tokenizer_folder = folder;
  read_generation_file(folder, model);
  return model;
}

// A checkpoint of version 1 has no description of its own. Its run's folder has one if the run has
// ever ended, and otherwise run.json names the model that it started from.
ModelFiles open_checkpoint(const Path& path, Need need, const std::string& base) {
  const RegionSource weights = read_checkpoint(path, kMasterWeights);
  const Path run = fs::canonical(path).parent_path().parent_path();
  const Path folder = fs::exists(path / kDescriptionFolder) ? path / kDescriptionFolder : run;
  if (fs::exists(folder / kAdapterConfigFile)) return open_adapter(folder, &weights, need, base);
  if (fs::exists(folder / kModelConfigFile)) return open_base(path, folder);

  const Settings started(run / "run.json");
  const int64_t rank = started.integer("lora", 0, 0, INT32_MAX);
  const std::string name = base.empty() ? started.text("model") : base;
  note("{} has only weights, so its tokenizer and chat template are those of {}.", path.string(),
       name);
  ModelFiles model =
      open_base(name, resolve_model(name, rank > 0 ? need : std::min(need, Need::kTokenizer)));
  if (rank > 0) {
    attach(model, run,
           {rank, started.number("lora_alpha"), false,
            adapted_modules(contents_of(weights), model.config)});
  }
  return model;
}

ModelFiles open_folder(const std::string& name, const Path& path, Need need,
                       const std::string& base) {
  return fs::exists(path / kAdapterConfigFile) ? open_adapter(path, nullptr, need, base)
                                               : open_base(name, path);
}

std::shared_ptr<const Path> make_scratch_folder() {
  std::string name = fs::temp_directory_path() / "weft-XXXXXX";
  if (mkdtemp(name.data()) == nullptr)
    fail("{}: cannot make a temporary folder. TMPDIR says where.", name);
  return {new Path(name), [](const Path* folder) {
            std::error_code ignored;
            fs::remove_all(*folder, ignored);
            delete folder;
          }};
}

}  // namespace

ModelFiles ModelFiles::open(const std::string& name, Need need, const std::string& base) {
  const Path path = resolve_model(name, need);
  finish_publishing(path);
  const bool is_checkpoint = fs::exists(path / kManifestFile);
  ModelFiles model =
      is_checkpoint ? open_checkpoint(path, need, base) : open_folder(name, path, need, base);
  if (is_checkpoint) model.checkpoint = path;
  // Trained weights aren't quantized, whatever the run began with.
  if (is_checkpoint && model.lora.rank == 0)
    model.config.quantization = model.stored_quantization = {};
  if (!base.empty() && model.lora.rank == 0)
    refuse("--base says where an adapter's base is, and {} is no adapter. Leave it out.", name);
  return model;
}

void ModelFiles::set_quantize(Quantize wanted) {
  const Packing& stored = stored_quantization.packing;
  // Only bitsandbytes' blocks cross rows.
  const bool is_so_already = (wanted == Quantize::kNf4 && stored.crosses_rows) ||
                             (wanted == Quantize::kFp8 && stored.codes == kFp8Packing.codes);
  quantize = is_so_already ? Quantize::kNone : wanted;
  config.quantization = is_so_already ? stored_quantization : Quantization{packing_for(wanted)};
}

void ModelFiles::take_tokenizer(const Path& folder) {
  const auto size_in = [](const Path& place, int64_t otherwise) {
    return fs::exists(place / "tokenizer.json") ? Tokenizer::load(place).size() : otherwise;
  };
  const int64_t size = size_in(folder, 0);
  const auto known = static_cast<int32_t>(std::min(config.vocab, size_in(tokenizer_folder, size)));
  first_new_token = std::min(first_new_token, known);
  for (int32_t id = known; id < size; ++id) added_tokens.push_back(id);
  config.vocab = std::max(config.vocab, size);
  tokenizer_folder = folder;
}

void ModelFiles::add_tokens(const std::vector<std::string>& texts) {
  if (texts.empty()) return;
  Tokenizer::load(tokenizer_folder);  // So that a fault is reported with the user's own path.
  scratch = make_scratch_folder();
  std::vector<Path> files = tokenizer_files_in(tokenizer_folder);
  if (fs::exists(tokenizer_folder / kModelConfigFile)) files.emplace_back(kModelConfigFile);
  for (const Path& file : files) {
    make_folder((*scratch / file).parent_path());
    write_file(*scratch / file, MappedFile(tokenizer_folder / file).bytes());
  }
  std::ranges::copy(add_special_tokens(*scratch, texts), std::back_inserter(added_tokens));
  take_tokenizer(*scratch);
}

void ModelFiles::unwrap() {
  if (config.wrapper.empty()) return;
  const std::vector<int32_t> end_tokens = config.end_tokens;  // Perhaps generation_config.json's.
  settings = text_settings(settings);
  config = read_config(settings);
  config.end_tokens = end_tokens;
  inheritance.layout = FileLayout::usual(config);
}

void ModelFiles::adopt_tokenizers_tokens() {
  if (!fs::exists(tokenizer_folder / "tokenizer.json")) return;
  const Tokenizer tokenizer = Tokenizer::load(tokenizer_folder);
  Json json = settings.json();
  json["bos_token_id"] = tokenizer.bos() ? Json(*tokenizer.bos()) : Json();
  if (tokenizer.eos()) json["eos_token_id"] = *tokenizer.eos();
  json["pad_token_id"] = nullptr;
  json["vocab_size"] = config.vocab;
  settings = Settings(json, (path / kModelConfigFile).string());
  config = read_config(settings);
  generation_file.clear();
}

void ModelFiles::require_tokenizer_fits() const {
  if (tokenizer_folder == path || !fs::exists(tokenizer_folder / "tokenizer.json") ||
      keeps_its_stages(tokenizer_folder, settings.text("model_type")))
    return;
  refuse(
      "in a {} model's folder, Transformers and weft would split text otherwise than the tokenizer "
      "of {} does. Use a tokenizer of that family, or a llama model.",
      config.family, tokenizer_folder.string());
}

std::vector<Weight> list_weights(const ModelConfig& config, const Lora& lora, bool of_adapter) {
  const Decoder whole(config, lora, {}, true);
  std::vector<Weight> weights;
  std::set<std::string> seen;
  for (const Unit& unit : whole.units()) {
    for (const Parameter& parameter : unit.parameters) {
      if (parameter.is_adapter != of_adapter) continue;
      for (const Piece& piece : parameter.pieces) {
        if (seen.insert(piece.weight.name).second) weights.push_back(piece.weight);
      }
    }
  }
  return weights;
}

std::vector<Path> tokenizer_files_in(const Path& folder) {
  std::vector<Path> names;
  for (const char* name : {"tokenizer.json", "tokenizer_config.json", "special_tokens_map.json",
                           "added_tokens.json", "vocab.json", "merges.txt", "tokenizer.model",
                           "chat_template.jinja", "chat_template.json"}) {
    if (fs::exists(folder / name)) names.emplace_back(name);
  }
  const Path more = "additional_chat_templates";
  std::error_code absent;
  for (const Path& file : fs::directory_iterator(folder / more, absent)) {
    if (file.extension() == ".jinja") names.push_back(more / file.filename());
  }
  return names;
}

std::vector<Path> processor_files_in(const Path& folder) {
  std::vector<Path> names;
  for (const char* name : kProcessorFiles) {
    if (fs::exists(folder / name)) names.emplace_back(name);
  }
  return names;
}

}  // namespace weft
