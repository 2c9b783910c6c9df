// OLMo 2: Llama with its norms moved behind the sublayers, and with norms on q and k.

#include "model/families/olmo2.h"

#include "model/layers/group_norm.h"
#include "model/tape/shapes.h"
#include "model/tape/tensor_parallel.h"

namespace weft {
namespace {

// A norm needs all the heads, so every tensor-parallel rank projects them all, and then keeps its
// own.
Layer attention_with_whole_norms(const Builder& builder, const AttentionSpec& spec, float eps) {
  const ops::Heads own = spec.own_heads(builder);
  LinearSpec projections = spec.input_projections(builder);
  projections.split = LinearSpec::Split::kNone;
  const Linear in(builder, projections);
  const auto norm_of = [&](const std::string& name, int64_t heads) {
    const int64_t width = heads * spec.head_dim;
    return GroupNorm{width, eps,
                     builder.add_vector(name + ".weight", width, 1, Placement::kPartial)};
  };
  const GroupNorm q_norm = norm_of(spec.names.q_norm, spec.heads);
  const GroupNorm k_norm = norm_of(spec.names.k_norm, spec.kv_heads);
  const RopeConfig rope = spec.rope.value_or(RopeConfig());
  const Rope rotate_q(builder, rope, {.query_heads = own.query_heads, .dim = own.dim});
  const Rope rotate_k(builder, rope, {.query_heads = own.kv_heads, .dim = own.dim});
  const DotProductAttention attend(builder, own);
  const Linear out = spec.output_projection(builder);

  return [=, place = builder.place](const Var& x) {
    const TapeScope scope(x.pass(), "attention");
    const auto own_part = [&](const Var& all) {
      const int64_t count = all.cols() / place.layout.tp;
      return columns(all, place.tp() * count, count);
    };
    const auto [all_q, all_k, all_v] = split(in(gather_tokens(x)), {q_norm.dim, k_norm.dim});
    const Var q = rotate_q(own_part(q_norm(all_q)));
    const Var k = rotate_k(own_part(k_norm(all_k)));
    return sum_over_ranks(out(attend(q, k, own_part(all_v))));
  };
}

}  // namespace

Layer OlmoBlock::build(const Builder& builder) const {
  const Layer attend = attention_with_whole_norms(builder, attention, norm.eps);
  const Norm after_attention(builder, "post_attention_layernorm", norm);
  const Mlp feed_forward(builder, mlp);
  const Norm after_mlp(builder, "post_feedforward_layernorm", norm);
  return [=](Var x) {  // x: [tokens, width]
    x = x + after_attention(attend(x));
    return x + after_mlp(feed_forward(x));
  };
}

OlmoBlock read_olmo_block(const Settings& json, ModelConfig& config) {
  const FamilyDefaults defaults{.max_positions = 2048, .eps = 1e-5, .pad_token = 1};
  config = read_llama_frame(json, defaults);
  OlmoBlock block{config.final_norm,
                  read_heads(json, config, defaults),
                  {json.size("intermediate_size"), read_activation(json)}};
  block.attention.qkv_bias = block.attention.out_bias = json.flag("attention_bias", false);
  return block;
}

ModelConfig read_olmo2(const Settings& json) {
  ModelConfig config;
  OlmoBlock block = read_olmo_block(json, config);
  block.attention.rope = read_rope(json, block.attention.head_dim, config.max_positions, 1e4);
  config.add_layers(block, read_layer_count(json));
  return config;
}

}  // namespace weft
