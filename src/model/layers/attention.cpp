#include "model/layers/attention.h"

#include "model/tape/shapes.h"
#include "model/tape/tensor_parallel.h"

namespace weft {

ops::Heads AttentionSpec::own_heads(const Builder& builder) const {
  const int64_t own = builder.share_of(kv_heads, "KV heads");
  return {heads / kv_heads * own,
          own,
          head_dim,
          window,
          scale / static_cast<float>(scales_by_layer ? builder.layer + 1 : 1),
          cap};
}

LinearSpec AttentionSpec::input_projections(const Builder& builder) const {
  const std::vector parts = {heads * head_dim, kv_heads * head_dim, kv_heads * head_dim};
  LinearSpec linear{
      .inputs = builder.config.width, .split = LinearSpec::Split::kOutputs, .bias = qkv_bias};
  for (size_t i = 0; i < names.qkv.size(); ++i)
    linear.modules.push_back({names.qkv[i], names.qkv.size() == 1 ? parts : std::vector{parts[i]}});
  return linear;
}

Linear AttentionSpec::output_projection(const Builder& builder) const {
  return {builder, names.out, heads * head_dim, builder.config.width, LinearSpec::Split::kInputs,
          out_bias};
}

Layer AttentionSpec::build(const Builder& builder) const {
  const ops::Heads own = own_heads(builder);
  const DotProductAttention attend(builder, own, {.sinks = names.sinks});
  const Linear in(builder, input_projections(builder));
  const Linear out = output_projection(builder);
  std::optional<Rope> rotate;
  if (rope) rotate.emplace(builder, *rope, own);
  if (rotate && qk_norm) rotate->add_norms(builder, *qk_norm, names.q_norm, names.k_norm);

  return [=](const Var& x) {
    const TapeScope scope(x.pass(), "attention");
    const auto [qk, v] = split(in(gather_tokens(x)), {own.query_width() + own.kv_width()});
    const auto [q, k] = split(rotate ? (*rotate)(qk) : qk, {own.query_width()});
    return sum_over_ranks(out(attend(q, k, v)));
  };
}

}  // namespace weft
