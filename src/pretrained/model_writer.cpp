#include "pretrained/model_writer.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/publish.h"
#include "model/wrappers.h"
#include "pretrained/peft.h"
#include "pretrained/rounding.h"
#include "text/tokenizer_files.h"

namespace weft {
namespace {

namespace fs = std::filesystem;

void copy_if_present(const Path& from, const Path& to) {
  if (!fs::exists(from)) return;
  make_folder(to.parent_path());
  write_file(to, MappedFile(from).bytes());
}

// A base model stops only at the end of a document, and other programs ask this file where to stop.
void write_generation_file(const ModelFiles& model, const Path& out) {
  std::vector<int32_t> ends = model.config.end_tokens;
  for (const int32_t id : model.turn_ends) {
    if (std::ranges::count(ends, id) == 0) ends.push_back(id);
  }
  if (ends == model.config.end_tokens) return copy_if_present(model.generation_file, out);
  Json json = Json::object();
  if (fs::exists(model.generation_file)) {
    json = Settings(model.generation_file).json();
    json.erase("_from_model_config");  // With it, Transformers may prefer config.json's.
  } else {
    for (const Settings& level : {text_settings(model.settings), model.settings}) {
      for (const char* key : {"bos_token_id", "pad_token_id"}) {
        if (level.has(key)) json[key] = level.json().at(key);
      }
    }
  }
  json["eos_token_id"] = ends;
  write_json(out, json);
}

void write_text_files(const ModelFiles& model, const Path& out, bool leaves_its_config) {
  for (const Path& file : tokenizer_files_in(model.tokenizer_folder)) {
    const bool is_template = file.extension() == ".jinja" || file.stem() == "chat_template";
    if (model.chat_template && is_template) continue;
    copy_if_present(model.tokenizer_folder / file, out / file);
  }
  if (model.chat_template) write_file(out / "chat_template.jinja", *model.chat_template);
  if (fs::exists(out / "tokenizer.json"))
    write_tokenizer_config(model.tokenizer_folder, out, leaves_its_config);
  write_generation_file(model, out / kGenerationFile);
  if (model.config.wrapper.empty()) return;
  for (const Path& file : processor_files_in(model.path))
    copy_if_present(model.path / file, out / file);
}

void write_model_config(const Path& folder, const ModelFiles& model, DType dtype) {
  Settings settings = model.settings;
  if (model.config.vocab != model.stored_vocab)
    settings = with_text_setting(settings, "vocab_size", model.config.vocab);
  if (model.config.family == "gemma4_text")
    settings = with_text_setting(settings, "vocab_size_per_layer_input", model.config.vocab);
  if (model.config.tied != model.stored_tied)
    settings = with_text_setting(settings, "tie_word_embeddings", false);
  const char* type = dtype == DType::kF32   ? "float32"
                     : dtype == DType::kF16 ? "float16"
                                            : "bfloat16";
  const auto describe_weights = [&](Json& level) {
    level.erase("quantization_config");
    for (const char* key : {"dtype", "torch_dtype"}) {
      if (level.contains(key)) level[key] = type;
    }
  };
  Json json = settings.json();
  json.erase("auto_map");  // It names code that isn't copied, for a class that Transformers has.
  // Transformers 4 and 5 spell an infinity differently, and both have this default.
  if (settings.numbers("time_step_limit") == std::vector<double>{0, INFINITY})
    json.erase("time_step_limit");
  if (!json.contains("dtype")) json["torch_dtype"] = type;
  if (model.config.tied != model.stored_tied)
    json["tie_word_embeddings"] = false;  // A wrapper's own.
  describe_weights(json);
  if (!model.config.wrapper.empty()) describe_weights(json["text_config"]);
  write_json(folder / kModelConfigFile, json);
}

// A hub name is pinned to the commit that was trained on.
std::string lasting_name(const ModelFiles& model) {
  const std::optional<std::string> commit = hub_commit_of(model.path);
  if (!commit || Path(model.name).is_absolute()) return model.name;
  return model.name.substr(0, model.name.find('@')) + "@" + *commit;
}

void write_settings(const Path& folder, const ModelFiles& model, DType dtype) {
  make_folder(folder);
  const bool is_adapter = model.lora.rank > 0;
  write_text_files(model, folder, is_adapter || model.tokenizer_folder != model.path);
  if (!is_adapter) return write_model_config(folder, model, dtype);
  write_adapter_config(folder, lasting_name(model), model.lora, model.config);
  write_known_base(folder, model.settings, model.base_checksum(), model.quantize);
}

}  // namespace

void write_description(const Path& folder, const ModelFiles& model, DType dtype) {
  write_settings(folder, model, dtype);
  if (model.lora.rank == 0) model.inheritance.save(folder, model.config, dtype);
}

void publish_model(const Path& folder, const ModelFiles& model, const RegionSource& weights,
                   DType dtype, uint64_t seed) {
  const bool is_adapter = model.lora.rank > 0;
  Publication result(folder);
  write_settings(result.draft(), model, dtype);
  if (is_adapter) {
    write_adapter_weights(result.draft(), model.config, model.lora, weights);
  } else {
    const std::vector<Weight> list = list_weights(model.config, {}, false);
    const RegionSource rounded = rounded_keeping_updates(weights, list, dtype, seed);
    std::vector<TensorToWrite> tensors = to_write(rounded, list, model.inheritance.layout, dtype);
    std::ranges::move(model.inheritance.tensors_to_write(dtype), std::back_inserter(tensors));
    write_model_weights(result.draft(), tensors);
  }
  result.publish(is_adapter ? kAdapterConfigFile : kModelConfigFile, model_files_in);
}

std::vector<Path> model_files_in(const Path& folder) {
  std::vector<Path> names;
  for (const char* name : {kModelConfigFile, kAdapterConfigFile, kAdapterWeightsFile,
                           kKnownBaseFile, kGenerationFile}) {
    if (fs::exists(folder / name)) names.emplace_back(name);
  }
  std::ranges::copy(weights_files_in(folder), std::back_inserter(names));
  std::ranges::copy(tokenizer_files_in(folder), std::back_inserter(names));
  std::ranges::copy(processor_files_in(folder), std::back_inserter(names));
  return names;
}

}  // namespace weft
