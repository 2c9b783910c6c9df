// GLM-4.7-Flash: DeepSeek-V3 at other sizes, whose config.json lists the dense layers.

#include "model/families/deepseek_v3.h"

namespace weft {

ModelConfig read_glm4_moe_lite(const Settings& given) {
  const Settings json =
      given.with_defaults(R"({"moe_intermediate_size": 1536, "n_routed_experts": 64,
      "num_experts_per_tok": 4, "routed_scaling_factor": 1.8, "n_group": 1, "topk_group": 1,
      "qk_nope_head_dim": 192, "v_head_dim": 256, "q_lora_rank": 768})");
  ModelConfig config = read_llama_frame(json, {.max_positions = 202752, .eps = 1e-5});
  PreNormBlock<LatentAttention> block{config.final_norm,
                                      read_latent_attention(json, config.max_positions),
                                      {json.size("intermediate_size"), read_activation(json)},
                                      read_deepseek_experts(json)};
  const int64_t layers = read_layer_count(json);
  const std::vector<std::string> types = json.texts("mlp_layer_types");
  if (!types.empty() &&
      (std::ssize(types) != layers ||
       std::ranges::count(types, "dense") + std::ranges::count(types, "sparse") != layers))
    json.reject("mlp_layer_types", "and should give dense or sparse for each layer");
  for (int64_t i = 0; i < layers; ++i) {
    block.is_sparse = types.empty() ? i > 0 : types[i] == "sparse";
    config.add_layers(block);
  }
  return config;
}

}  // namespace weft
