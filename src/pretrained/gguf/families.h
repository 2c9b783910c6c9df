#pragma once

// llama.cpp's architectures. Each function gives a model with its layers and its own keys, which is
// still to be finished. writer.cpp says which model_type takes which.

#include "pretrained/gguf/model.h"

namespace weft {

GgufModel as_chatglm(const ModelFiles& files);
GgufModel as_deepseek2(const ModelFiles& files);
GgufModel as_gemma2(const ModelFiles& files);
GgufModel as_gemma3(const ModelFiles& files);
GgufModel as_gemma4(const ModelFiles& files);
GgufModel as_glm4(const ModelFiles& files);
GgufModel as_glm4moe(const ModelFiles& files);
GgufModel as_gpt2(const ModelFiles& files);
GgufModel as_gpt_oss(const ModelFiles& files);
GgufModel as_granite(const ModelFiles& files);
GgufModel as_lfm2(const ModelFiles& files);
GgufModel as_llama(const ModelFiles& files);
GgufModel as_mistral3(const ModelFiles& files);
GgufModel as_nemotron_h(const ModelFiles& files);
GgufModel as_olmo2(const ModelFiles& files);
GgufModel as_phi3(const ModelFiles& files);
GgufModel as_qwen2(const ModelFiles& files);
GgufModel as_qwen2moe(const ModelFiles& files);
GgufModel as_qwen3(const ModelFiles& files);
GgufModel as_qwen35(const ModelFiles& files);
GgufModel as_qwen3moe(const ModelFiles& files);
GgufModel as_qwen3next(const ModelFiles& files);
GgufModel as_smollm3(const ModelFiles& files);

}  // namespace weft
