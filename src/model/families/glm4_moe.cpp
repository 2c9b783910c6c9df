// GLM-4.5 to 4.7: DeepSeek-V3's experts, with grouped-query attention that rotates half of a head.

#include "model/families/deepseek_v3.h"

namespace weft {

ModelConfig read_glm4_moe(const Settings& given) {
  const Settings json =
      given.with_defaults(R"({"moe_intermediate_size": 1408, "n_routed_experts": 128,
      "routed_scaling_factor": 1, "n_group": 1, "topk_group": 1, "first_k_dense_replace": 1})");
  const FamilyDefaults defaults{
      .kv_heads = 8, .max_positions = 131072, .eps = 1e-5, .rotated_share = 0.5};
  ModelConfig config = read_llama_frame(json, defaults);
  StandardBlock block = read_llama_block(json, config, defaults);
  block.attention.qkv_bias = json.flag("attention_bias", false);
  if (json.flag("use_qk_norm", false)) block.attention.qk_norm = block.norm;
  add_deepseek_layers(json, block, config);
  return config;
}

}  // namespace weft
