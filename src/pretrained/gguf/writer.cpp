#include "pretrained/gguf/writer.h"

#include "pretrained/gguf/families.h"
#include "pretrained/gguf/precision.h"
#include "pretrained/rounding.h"
#include "text/gguf_tokenizer.h"

namespace weft {

GgufModel as_llama_cpp_has_it(const ModelFiles& files) {
  static const std::map<std::string, GgufModel (*)(const ModelFiles&)> kByModelType = {
      {"deepseek_v3", as_deepseek2},
      {"gemma2", as_gemma2},
      {"gemma3_text", as_gemma3},
      {"gemma4_text", as_gemma4},
      {"gemma4_unified_text", as_gemma4},
      {"glm", as_chatglm},
      {"glm4", as_glm4},
      {"glm4_moe", as_glm4moe},
      {"glm4_moe_lite", as_deepseek2},
      {"gpt2", as_gpt2},
      {"gpt_oss", as_gpt_oss},
      {"granite", as_granite},
      {"granitemoehybrid", as_granite},
      {"lfm2", as_lfm2},
      {"llama", as_llama},
      {"ministral", as_llama},
      {"ministral3", as_mistral3},
      {"mistral", as_llama},
      {"mixtral", as_llama},
      {"nemotron_h", as_nemotron_h},
      {"olmo2", as_olmo2},
      {"olmo3", as_olmo2},
      {"phi3", as_phi3},
      {"qwen2", as_qwen2},
      {"qwen2_moe", as_qwen2moe},
      {"qwen3", as_qwen3},
      {"qwen3_5_moe_text", as_qwen35},
      {"qwen3_5_text", as_qwen35},
      {"qwen3_moe", as_qwen3moe},
      {"qwen3_next", as_qwen3next},
      {"smollm3", as_smollm3}};
  const auto found = kByModelType.find(files.config.family);
  if (found == kByModelType.end()) {
    refuse(
        "{}: weft writes no GGUF of a {} model. Use --format hf, and llama.cpp's "
        "convert_hf_to_gguf.py.",
        files.path.string(), files.config.family);
  }
  GgufModel model = found->second(files);
  model.finish();
  return model;
}

DType dtype_before_writing(GgufType type) {
  return type == GgufType::kBF16  ? DType::kBF16
         : type == GgufType::kF16 ? DType::kF16
                                  : DType::kF32;
}

void write_gguf_model(const Path& file, const ModelFiles& files, const RegionSource& weights,
                      GgufType type) {
  const GgufModel model = as_llama_cpp_has_it(files);
  const ModelConfig& config = files.config;
  GgufMetadata metadata = gguf_tokenizer(files.tokenizer_folder, config.vocab, config.end_tokens);
  metadata.insert(model.metadata().begin(), model.metadata().end());
  metadata["general.file_type"] = file_type_of(type);
  metadata["general.quantization_version"] = 2U;

  const RegionSource rounded = rounded_keeping_updates(weights, list_weights(config, {}, false),
                                                       dtype_before_writing(type), 0);
  const std::vector<GgufType> types = tensor_types(model, type);
  std::vector<GgufTensor> tensors;
  for (const auto& [name, values] : model.tensors()) {
    GgufTensor& tensor =
        tensors.emplace_back(GgufTensor{name, types[tensors.size()], values.shape});
    const RegionSource& source = values.stays_fp32 ? weights : rounded;
    for (const auto& read : values.parts)
      tensor.parts.emplace_back([&read, &source] { return read(source); });
  }
  write_gguf(file, metadata, tensors);
}

}  // namespace weft
