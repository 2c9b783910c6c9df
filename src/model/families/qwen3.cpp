// Qwen3: Llama with a norm on each head of q and k.

#include "model/config_readers.h"

namespace weft {

ModelConfig read_qwen3(const Settings& json) {
  const FamilyDefaults defaults{.kv_heads = 32, .head_dim = 128};
  ModelConfig config = read_llama_frame(json, defaults);
  StandardBlock block = read_llama_block(json, config, defaults);
  block.attention.qkv_bias = block.attention.out_bias = json.flag("attention_bias", false);
  block.attention.qk_norm = block.norm;
  add_qwen_layers(json, block, [](int64_t i, int64_t boundary) { return i >= boundary; }, config);
  return config;
}

}  // namespace weft
