#include "model/layers/mamba2.h"

#include "model/layers/convolution.h"
#include "model/layers/group_norm.h"
#include "model/layers/linear.h"
#include "model/layers/linear_attention.h"
#include "model/layers/time_step.h"
#include "model/tape/arithmetic.h"
#include "model/tape/shapes.h"
#include "model/tape/tensor_parallel.h"

namespace weft {

void Mamba2::read_step_limits(const Settings& json) {
  const char* key = json.has("mamba_dt_limit") ? "mamba_dt_limit" : "time_step_limit";
  if (!json.has(key)) return;
  const std::vector<double> limits = json.numbers(key);
  if (limits.size() != 2 || limits[0] > limits[1]) json.reject(key, "and should be [least, most]");
  least_step = static_cast<float>(limits[0]);
  most_step = static_cast<float>(limits[1]);
}

Layer Mamba2::build(const Builder& builder) const {
  using enum LinearSpec::Split;
  const int64_t width = builder.config.width;
  const int64_t values = heads * head_dim, keys = groups * state_size;
  builder.share_of(norm_groups, "groups in Mamba's norm");
  const int64_t own_groups = builder.share_of(groups, "groups of Mamba heads");
  const int64_t own_heads = heads / groups * own_groups;

  const Linear in(builder, {{{prefix + "in_proj", {values, values, keys, keys, heads}}},
                            width,
                            kOutputs,
                            projection_bias});
  const Convolution convolve(builder, {prefix + "conv1d", {values, keys, keys}}, taps,
                             convolution_bias, true);
  const TimeStep time_step(builder, prefix, heads, least_step, most_step);
  const LinearAttention attend(builder, {own_groups, own_heads, state_size, head_dim, false});
  Parameter d = builder.split_vector(prefix + "D", heads, true);
  Parameter gain = builder.split_vector(prefix + "norm.weight", values);
  d.mean = gain.mean = 1;
  const Parameter* skip = builder.add(std::move(d));
  const GroupNorm norm{values / norm_groups, eps, builder.add(std::move(gain)), true};
  // Transformers' fused kernel reads this weight and passes over its adapter, and for Nemotron-H
  // PEFT refuses one.
  const Linear out(builder, {.modules = {{prefix + "out_proj", {width}}},
                             .inputs = values,
                             .split = kInputs,
                             .bias = projection_bias,
                             .is_usual_target = false});

  return [=, value_width = own_heads * head_dim,
          key_width = own_groups * state_size](const Var& stream) {
    const TapeScope scope(stream.pass(), "mamba");
    const auto [z, xbc, dt] = split(in(gather_tokens(stream)), {value_width, convolve.channels()});
    const auto [x, b, c] = split(convolve(xbc), {value_width, key_width});
    const auto [log_decay, step] = time_step(dt);
    Var y = attend(c, b, x, log_decay, step);
    y = y + scaled(x, skip);
    return sum_over_ranks(out(norm(y, z)));
  };
}

}  // namespace weft
