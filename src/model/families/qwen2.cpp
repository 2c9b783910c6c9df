// Qwen2 and Qwen2.5: Llama with biases on q, k and v.

#include "model/config_readers.h"

namespace weft {

ModelConfig read_qwen2(const Settings& json) {
  const FamilyDefaults defaults{.kv_heads = 32};
  ModelConfig config = read_llama_frame(json, defaults);
  StandardBlock block = read_llama_block(json, config, defaults);
  block.attention.qkv_bias = true;
  add_qwen_layers(json, block, [](int64_t i, int64_t boundary) { return i >= boundary; }, config);
  return config;
}

}  // namespace weft
