#include "pretrained/model_writer.h"

#include <nlohmann/json.hpp>

#include "core/publish.h"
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
    for (const char* key : {"bos_token_id", "pad_token_id"}) {
      if (model.settings.has(key)) json[key] = model.settings.json().at(key);
    }
  }
  json["eos_token_id"] = ends;
  write_json(out, json);
}

void write_text_files(const ModelFiles& model, const Path& out, bool leaves_its_config) {
  for (const Path& file : tokenizer_files_in(model.tokenizer_folder)) {
    if (model.chat_template && file.extension() == ".jinja") continue;
    copy_if_present(model.tokenizer_folder / file, out / file);
  }
  if (model.chat_template) write_file(out / "chat_template.jinja", *model.chat_template);
  if (fs::exists(out / "tokenizer.json"))
    write_tokenizer_config(model.tokenizer_folder, out, leaves_its_config);
  write_generation_file(model, out / kGenerationFile);
}

void write_model_config(const Path& folder, const ModelFiles& model, DType dtype) {
  Json json = model.settings.json();
  const char* type = dtype == DType::kF32   ? "float32"
                     : dtype == DType::kF16 ? "float16"
                                            : "bfloat16";
  if (json.contains("dtype")) json["dtype"] = type;
  if (json.contains("torch_dtype") || !json.contains("dtype")) json["torch_dtype"] = type;
  if (model.config.vocab != model.stored_vocab) json["vocab_size"] = model.config.vocab;
  write_json(folder / kModelConfigFile, json);
}

// A hub name is pinned to the commit that was trained on.
std::string lasting_name(const ModelFiles& model) {
  const std::optional<std::string> commit = hub_commit_of(model.path);
  if (!commit || Path(model.name).is_absolute()) return model.name;
  return model.name.substr(0, model.name.find('@')) + "@" + *commit;
}

std::vector<TensorToWrite> to_write(const std::vector<Weight>& weights, const RegionSource& source,
                                    DType dtype) {
  std::vector<TensorToWrite> tensors;
  tensors.reserve(weights.size());
  for (const Weight& weight : weights) {
    const DType type = weight.stays_fp32 ? DType::kF32 : dtype;
    tensors.push_back({weight.name, type, weight.stored_shape(), [weight, &source, type] {
                         const Tensor values = source.read(weight.whole(), type);
                         return weight.is_transposed() ? transposed(values, type) : values;
                       }});
  }
  return tensors;
}

}  // namespace

void write_description(const Path& folder, const ModelFiles& model, DType dtype) {
  make_folder(folder);
  const bool is_adapter = model.lora.rank > 0;
  write_text_files(model, folder, is_adapter || model.tokenizer_folder != model.path);
  if (!is_adapter) return write_model_config(folder, model, dtype);
  write_adapter_config(folder, lasting_name(model), model.lora,
                       list_weights(model.config, model.lora, true), model.config);
  write_known_base(folder, model.settings, model.base_checksum());
}

void publish_model(const Path& folder, const ModelFiles& model, const RegionSource& weights,
                   DType dtype, uint64_t seed) {
  const bool is_adapter = model.lora.rank > 0;
  const std::vector<Weight> list = list_weights(model.config, model.lora, is_adapter);
  Publication result(folder);
  write_description(result.draft(), model, dtype);
  if (is_adapter) {
    write_safetensors(result.draft() / kAdapterWeightsFile, to_write(list, weights, DType::kF32));
  } else {
    const RegionSource rounded = rounded_keeping_updates(weights, list, dtype, seed);
    write_model_weights(result.draft(), to_write(list, rounded, dtype));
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
  return names;
}

}  // namespace weft
