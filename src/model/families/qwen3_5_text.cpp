// Qwen3.5 and later: three layers of gated DeltaNet to each of gated attention, which rotates a
// quarter of each head. Gains are stored as w - 1. For text, its M-RoPE is plain RoPE.

#include "model/families/qwen3_5_text.h"

#include "model/tape/shapes.h"
#include "model/tape/tensor_parallel.h"

namespace weft {
namespace {

GatedDeltaNet read_gated_delta_net(const Settings& json, float eps, bool grouped_projections) {
  if (read_activation(json) != ops::Nonlinearity::kSilu)
    json.reject("hidden_act", "and weft's DeltaNet has silu");
  const ops::RecurrentHeads heads{json.integer("linear_num_key_heads", 16, 1, kMostHeads),
                                  json.size("linear_num_value_heads", 32),
                                  json.size("linear_key_head_dim", 128),
                                  json.size("linear_value_head_dim", 128), true};
  if (heads.value_heads % heads.key_heads != 0)
    json.reject("linear_num_key_heads", "and should divide linear_num_value_heads");
  return {heads, json.integer("linear_conv_kernel_dim", 4, 1, ops::kMostTaps), eps,
          grouped_projections};
}

}  // namespace

Layer GatedAttention::build(const Builder& builder) const {
  const ops::Heads own = own_heads(builder);
  LinearSpec projections = input_projections(builder);
  projections.modules[0] = {names.qkv[0], {heads * head_dim, heads * head_dim}, heads};
  const Linear in(builder, projections);
  const auto normed_rope = [&](int64_t count, const std::string& norm_name) {
    Rope rotate(builder, rope.value_or(RopeConfig()), {.query_heads = count, .dim = head_dim});
    rotate.add_norms(builder, qk_norm.value_or(NormSpec()), norm_name);
    return rotate;
  };
  const Rope rotate_q = normed_rope(own.query_heads, names.q_norm);
  const Rope rotate_k = normed_rope(own.kv_heads, names.k_norm);
  const DotProductAttention attend(builder, own);
  const Linear out = output_projection(builder);

  return [=](const Var& x) {
    const TapeScope scope(x.pass(), "attention");
    const auto [q, gate, k, v] =
        split(in(gather_tokens(x)), {own.query_width(), own.query_width(), own.kv_width()});
    const Var rotated_q = rotate_q(q);
    const Var y = attend(rotated_q, rotate_k(k), v);
    return sum_over_ranks(out(gated(ops::Nonlinearity::kSigmoid, gate, y)));
  };
}

ModelConfig read_qwen_hybrid(const Settings& json, int64_t kv_heads,
                             const std::optional<ExpertsSpec>& experts, bool grouped_projections) {
  if (!json.flag("attn_output_gate", true))
    json.reject("attn_output_gate", "and this family always has the gate");
  if (read_activation(json, "output_gate_type") != ops::Nonlinearity::kSilu)
    json.reject("output_gate_type", "and weft's DeltaNet has silu");
  const FamilyDefaults defaults{.kv_heads = kv_heads, .head_dim = 256, .rotated_share = 0.25};
  ModelConfig config = read_llama_frame(json, defaults);
  config.final_norm.weight_offset = 1;
  StandardBlock block = read_llama_block(json, config, defaults);
  block.attention.qkv_bias = block.attention.out_bias = json.flag("attention_bias", false);
  block.attention.qk_norm = block.norm;
  block.experts = experts.value_or(ExpertsSpec());
  const GatedDeltaNet delta_net = read_gated_delta_net(json, block.norm.eps, grouped_projections);

  const int64_t period = json.size("full_attention_interval", 4);
  const std::vector<bool> recurrent =
      read_layer_types(json, "linear_attention", [&](int64_t i) { return (i + 1) % period != 0; });
  for (int64_t i = 0; i < std::ssize(recurrent); ++i) {
    block.is_sparse = experts && is_sparse_qwen_layer(json, i);
    recurrent[i] ? config.add_layers(block.with(delta_net))
                 : config.add_layers(block.with(GatedAttention{block.attention}));
  }
  return config;
}

ModelConfig read_qwen3_5_text(const Settings& json) { return read_qwen_hybrid(json, 4, {}); }

}  // namespace weft
