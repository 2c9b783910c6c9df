#include "model/layers/attention.h"

#include "model/tape/shapes.h"
#include "model/tape/tensor_parallel.h"

namespace weft {
namespace {

ops::Heads own_heads(const Builder& builder, const AttentionSpec& spec) {
  const int64_t kv_heads = builder.share_of(spec.kv_heads, "KV heads");
  return {spec.heads / spec.kv_heads * kv_heads, kv_heads, spec.head_dim, spec.window,
          spec.scale / static_cast<float>(spec.scales_by_layer ? builder.layer + 1 : 1)};
}

LinearSpec qkv_spec(const AttentionSpec& spec, int64_t width) {
  const int64_t kv_width = spec.kv_heads * spec.head_dim;
  const std::vector parts = {spec.heads * spec.head_dim, kv_width, kv_width};
  const std::vector<std::string>& names = spec.names.qkv;
  LinearSpec linear{.inputs = width, .split = LinearSpec::Split::kOutputs, .bias = spec.qkv_bias};
  for (size_t i = 0; i < names.size(); ++i)
    linear.modules.push_back({names[i], names.size() == 1 ? parts : std::vector{parts[i]}});
  return linear;
}

}  // namespace

Attention::Attention(const Builder& builder, const AttentionSpec& spec)
    : attend_(builder, own_heads(builder, spec)),
      qkv_(builder, qkv_spec(spec, builder.config.width)),
      out_(builder, spec.names.out, spec.heads * spec.head_dim, builder.config.width,
           LinearSpec::Split::kInputs, spec.out_bias) {
  if (!spec.rope) return;
  rope_.emplace(builder, *spec.rope, attend_.heads());
  if (spec.qk_norm) rope_->add_norms(builder, *spec.qk_norm, spec.names.q_norm, spec.names.k_norm);
}

Var Attention::operator()(const Var& x) const {
  const TapeScope scope(x.pass(), "attention");
  const ops::Heads& heads = attend_.heads();
  const auto [qk, v] = split(qkv_(gather_tokens(x)), heads.query_width() + heads.kv_width());
  const auto [q, k] = split(rope_ ? (*rope_)(qk) : qk, heads.query_width());
  return sum_over_ranks(out_(attend_(q, k, v)));
}

}  // namespace weft
