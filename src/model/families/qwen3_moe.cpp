// Qwen3's mixture of experts.

#include "model/config_readers.h"

namespace weft {

ModelConfig read_qwen3_moe(const Settings& json) {
  const FamilyDefaults defaults{.kv_heads = 4};
  ModelConfig config = read_llama_frame(json, defaults);
  StandardBlock block = read_llama_block(json, config, defaults);
  block.attention.qkv_bias = block.attention.out_bias = json.flag("attention_bias", false);
  block.attention.qk_norm = block.norm;
  block.experts =
      read_experts(json, json.size("moe_intermediate_size"), json.flag("norm_topk_prob", false));
  add_qwen_layers(json, block, [](int64_t, int64_t) { return true; }, config);
  return config;
}

}  // namespace weft
