// DeepSeek-V3: multi-head latent attention (MLA), and after the first few layers a mixture of
// experts that is routed by sigmoids and has a shared expert.

#include <cmath>

#include "model/config_readers.h"
#include "model/layers/norm.h"
#include "model/tape/arithmetic.h"
#include "model/tape/shapes.h"
#include "model/tape/tensor_parallel.h"

namespace weft {
namespace {

// Queries, keys and values are expanded from narrow latents. A head of q or k has `plain` features
// and then rotated ones, and all the heads of k have the same rotated features.
struct LatentAttention {
  int64_t heads = 0;
  int64_t q_rank = 0;  // 0 is a plain projection.
  int64_t kv_rank = 0;
  int64_t plain = 0, value_dim = 0;
  RopeConfig rope;
  bool adjacent_pairs = true;
  float scale = 1;
  bool bias = false;

  static constexpr NormSpec kLatentNorm{.eps = 1e-6F};

  Layer build_queries(const Builder& builder, int64_t outputs) const {
    using enum LinearSpec::Split;
    const int64_t width = builder.config.width;
    if (q_rank == 0) return Linear(builder, "self_attn.q_proj", width, outputs, kOutputs);
    const Linear compress(builder, "self_attn.q_a_proj", width, q_rank, kNone, bias);
    const Norm norm(builder, "self_attn.q_a_layernorm", kLatentNorm, q_rank);
    const Linear expand(builder, "self_attn.q_b_proj", q_rank, outputs, kOutputs);
    return [=](const Var& x) { return expand(norm(compress(x))); };
  }

  Layer build(const Builder& builder) const {
    using enum LinearSpec::Split;
    const int64_t width = builder.config.width, dim = plain + rope.rotated_features();
    const int64_t own = builder.share_of(heads, "heads");
    const Layer queries = build_queries(builder, heads * dim);
    const Linear compress(builder, "self_attn.kv_a_proj_with_mqa", width,
                          kv_rank + rope.rotated_features(), kNone, bias);
    const Norm norm(builder, "self_attn.kv_a_layernorm", kLatentNorm, kv_rank);
    const Linear expand(builder, "self_attn.kv_b_proj", kv_rank, heads * (plain + value_dim),
                        kOutputs);
    const Linear out(builder, "self_attn.o_proj", heads * value_dim, width, kInputs, bias);
    const Rope rotate(builder, rope, {.query_heads = own, .dim = dim}, adjacent_pairs);
    const DotProductAttention attend(builder, {own, own, dim, 0, scale});

    return [=, *this](const Var& stream) {
      const TapeScope scope(stream.pass(), "attention");
      const Var x = gather_tokens(stream);
      const auto [latent, shared_key] = split(compress(x), kv_rank);
      // With a row for each head of each token: [tokens * heads, features]
      const auto [key, value] = split(reshape(expand(norm(latent)), plain + value_dim), plain);
      const Var k = reshape(concatenate(key, repeat_rows(shared_key, own)), own * dim);
      // Attention takes one size for all heads, so v is padded with zeros.
      const Var v = reshape(resize_columns(value, dim), own * dim);
      const Var q = rotate(queries(x));
      const Var y = resize_columns(reshape(attend(q, rotate(k), v), dim), value_dim);
      return sum_over_ranks(out(reshape(y, own * value_dim)));
    };
  }
  bool operator==(const LatentAttention&) const = default;
};

struct DeepseekBlock {
  NormSpec norm;
  LatentAttention attention;
  MlpSpec mlp;
  std::optional<ExpertsSpec> experts;  // In place of `mlp`.

  Layer build(const Builder& builder) const {
    const Norm attention_norm(builder, "input_layernorm", norm);
    const Layer attend = attention.build(builder);
    const Norm mlp_norm(builder, "post_attention_layernorm", norm);
    const Layer feed_forward = experts ? Layer(Experts(builder, *experts)) : Mlp(builder, mlp);
    return [=](Var x) {  // x: [tokens, width]
      x = x + attend(attention_norm(x));
      return x + feed_forward(mlp_norm(x));
    };
  }
  bool operator==(const DeepseekBlock&) const = default;
};

LatentAttention read_latent_attention(const Settings& json, int64_t max_positions) {
  const int64_t rotated = json.size("qk_rope_head_dim", 64);
  if (rotated % 2 != 0) json.reject("qk_rope_head_dim", "and rotary positions need an even width");
  LatentAttention a{.heads = json.size("num_attention_heads"),
                    .q_rank = json.is_null("q_lora_rank") ? 0 : json.size("q_lora_rank", 1536),
                    .kv_rank = json.size("kv_lora_rank", 512),
                    .plain = json.size("qk_nope_head_dim", 128),
                    .value_dim = json.size("v_head_dim", 128),
                    .rope = read_rope(json, rotated, max_positions, 1e4),
                    .adjacent_pairs = json.flag("rope_interleave", true),
                    .bias = json.flag("attention_bias", false)};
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

ExpertsSpec read_deepseek_experts(const Settings& json) {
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
  ExpertsSpec spec{
      .router = {.routing = {count, json.integer("num_experts_per_tok", 8, 1,
                                                 count / groups * chosen_groups)},
                 .scoring = ops::Scoring::kSigmoid,
                 .normalize = !json.is_null("norm_topk_prob") && json.flag("norm_topk_prob", true),
                 .scale = static_cast<float>(json.positive("routed_scaling_factor", 2.5)),
                 .expert_groups = groups,
                 .chosen_groups = chosen_groups,
                 .fp32_logits = true,
                 .bias_name = "mlp.gate.e_score_correction_bias"}};
  spec.expert.intermediate = json.size("moe_intermediate_size", 2048);
  spec.expert.activation = read_activation(json);
  spec.shared =
      MlpSpec{.intermediate = spec.expert.intermediate * json.integer("n_shared_experts", 1, 1, 64),
              .activation = spec.expert.activation,
              .names = MlpSpec::Names::under("mlp.shared_experts.")};
  return spec;
}

}  // namespace

ModelConfig read_deepseek_v3(const Settings& json) {
  ModelConfig config = read_llama_frame(json, {.max_positions = 4096});
  const int64_t layers = read_layer_count(json);
  const int64_t dense = std::min(layers, json.integer("first_k_dense_replace", 3, 0, INT32_MAX));
  DeepseekBlock block{config.final_norm,
                      read_latent_attention(json, config.max_positions),
                      {json.size("intermediate_size"), read_activation(json)}};
  config.add_layers(block, dense);
  block.experts = read_deepseek_experts(json);
  config.add_layers(block, layers - dense);
  return config;
}

}  // namespace weft
