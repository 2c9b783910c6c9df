#include "model/layers/gated_delta_net.h"

#include "model/layers/convolution.h"
#include "model/layers/group_norm.h"
#include "model/layers/linear.h"
#include "model/layers/linear_attention.h"
#include "model/layers/time_step.h"
#include "model/tape/shapes.h"
#include "model/tape/tensor_parallel.h"

namespace weft {

Layer GatedDeltaNet::build(const Builder& builder) const {
  using enum LinearSpec::Split;
  const int64_t width = builder.config.width, count = heads.value_heads;
  const int64_t keys = heads.key_heads * heads.key_dim, values = count * heads.value_dim;
  ops::RecurrentHeads own = heads;
  own.key_heads = builder.share_of(heads.key_heads, "key heads of linear attention");
  own.value_heads = count / heads.key_heads * own.key_heads;

  LinearSpec projections{.inputs = width, .split = kOutputs};  // [q | k | v | z | b | a]
  if (grouped_projections) {
    projections.modules = {
        {"linear_attn.in_proj_qkvz", {keys, keys, values, values}, heads.key_heads},
        {"linear_attn.in_proj_ba", {count, count}, heads.key_heads}};
  } else {
    projections.modules = {{"linear_attn.in_proj_qkv", {keys, keys, values}},
                           {"linear_attn.in_proj_z", {values}},
                           {"linear_attn.in_proj_b", {count}},
                           {"linear_attn.in_proj_a", {count}}};
  }
  const Linear in(builder, projections);
  const Convolution convolve(builder, {"linear_attn.conv1d", {keys, keys, values}}, taps, false,
                             true);
  const TimeStep time_step(builder, "linear_attn.", count);
  const LinearAttention attend(builder, own);
  const GroupNorm norm{
      heads.value_dim, eps,
      builder.add_vector("linear_attn.norm.weight", heads.value_dim, 1, Placement::kPartial)};
  const Linear out(builder, "linear_attn.out_proj", values, width, kInputs);

  return [=](const Var& x) {
    const TapeScope scope(x.pass(), "linear_attention");
    const int64_t key_width = own.key_heads * own.key_dim;
    const auto [qkv, z, b, a] =
        split(in(gather_tokens(x)),
              {convolve.channels(), own.value_heads * own.value_dim, own.value_heads});
    const auto [q, k, v] = split(convolve(qkv), {key_width, key_width});
    const auto [log_decay, beta] = time_step(a, b);
    return sum_over_ranks(out(norm(attend(q, k, v, log_decay, beta), z)));
  };
}

}  // namespace weft
