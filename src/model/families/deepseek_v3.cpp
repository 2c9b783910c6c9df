// DeepSeek-V3: multi-head latent attention (MLA), and after the first few layers a mixture of
// experts that is routed by sigmoids and has a shared expert.

#include "model/families/deepseek_v3.h"

#include <cmath>

namespace weft {

LatentAttention read_latent_attention(const Settings& json, int64_t max_positions) {
  const int64_t rotated = json.size("qk_rope_head_dim", 64);
  if (rotated % 2 != 0) json.reject("qk_rope_head_dim", "and rotary positions need an even width");
  LatentAttention a{.heads = json.integer("num_attention_heads", {}, 1, kMostHeads),
                    .q_rank = json.is_null("q_lora_rank") ? 0 : json.size("q_lora_rank", 1536),
                    .kv_rank = json.size("kv_lora_rank", 512),
                    .plain = json.size("qk_nope_head_dim", 128),
                    .value_dim = json.size("v_head_dim", 128),
                    .rope = read_rope(json, rotated, max_positions, 1e4),
                    .bias = json.flag("attention_bias", false)};
  a.rope.adjacent_pairs = json.flag("rope_interleave", true);
  if (json.size("num_key_value_heads", a.heads) != a.heads)
    json.reject("num_key_value_heads", "and should equal num_attention_heads");
  if (a.value_dim > a.plain + rotated) json.reject("v_head_dim", "which is wider than a query");
  const double gain =
      a.rope.scaling == "default"
          ? 1
          : yarn_magnitude(a.rope.factor, rope_parameters(json).number("mscale_all_dim", 0));
  a.scale = static_cast<float>(gain * gain / std::sqrt(a.plain + rotated));
  return a;
}

RouterSpec read_sigmoid_router(const Settings& json, const std::string& name) {
  // DeepSeek's own code has other routers under these keys, and Transformers passes over them.
  for (const auto& [key, only] :
       {std::pair("scoring_func", "sigmoid"), {"topk_method", "noaux_tc"}}) {
    if (json.text(key, only) != only) json.reject(key, fmt::format("and weft implements {}", only));
  }
  if (json.size("moe_layer_freq", 1) != 1) json.reject("moe_layer_freq", "and weft implements 1");
  const int64_t count = json.integer("n_routed_experts", 256, 1, kMostExperts);
  const int64_t groups = json.is_null("n_group") ? 1 : json.integer("n_group", 8, 1, 64);
  if (count % groups != 0 || count / groups < 2)
    json.reject("n_group", "and should divide n_routed_experts into groups of two or more");
  const int64_t chosen_groups =
      json.is_null("topk_group") ? groups : json.integer("topk_group", 4, 1, groups);
  return {
      .routing = {count, json.integer("num_experts_per_tok", 8, 1, count / groups * chosen_groups)},
      .scoring = ops::Scoring::kSigmoid,
      .normalize = !json.is_null("norm_topk_prob") && json.flag("norm_topk_prob", true),
      .scale = static_cast<float>(json.positive("routed_scaling_factor", 2.5)),
      .expert_groups = groups,
      .chosen_groups = chosen_groups,
      .fp32_logits = true,
      .name = name,
      .selection_bias = name + ".e_score_correction_bias"};
}

ExpertsSpec read_deepseek_experts(const Settings& json) {
  ExpertsSpec spec{.router = read_sigmoid_router(json, "mlp.gate")};
  spec.expert.intermediate = json.size("moe_intermediate_size", 2048);
  spec.expert.activation = read_activation(json);
  spec.shared =
      MlpSpec{.intermediate = spec.expert.intermediate * json.integer("n_shared_experts", 1, 1, 64),
              .activation = spec.expert.activation,
              .names = MlpSpec::Names::under("mlp.shared_experts.")};
  return spec;
}

ModelConfig read_deepseek_v3(const Settings& json) {
  ModelConfig config = read_llama_frame(json, {.max_positions = 4096});
  const PreNormBlock<LatentAttention> block{
      config.final_norm,
      read_latent_attention(json, config.max_positions),
      {json.size("intermediate_size"), read_activation(json)}};
  add_deepseek_layers(json, block, config);
  return config;
}

}  // namespace weft
