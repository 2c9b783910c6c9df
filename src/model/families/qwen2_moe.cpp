// Qwen2's mixture of experts, which has a shared expert behind a gate.

#include "model/config_readers.h"

namespace weft {

ModelConfig read_qwen2_moe(const Settings& json) {
  const FamilyDefaults defaults{.kv_heads = 16};
  ModelConfig config = read_llama_frame(json, defaults);
  StandardBlock block = read_llama_block(json, config, defaults);
  block.attention.qkv_bias = json.flag("qkv_bias", true);
  block.experts = read_experts_with_gated_shared(json, json.flag("norm_topk_prob", false));
  add_qwen_layers(
      json, block, [](int64_t i, int64_t boundary) { return i % 2 == 0 && i < boundary; }, config);
  return config;
}

}  // namespace weft
