#include "model/layers/convolution.h"

#include "model/tape/shapes.h"

namespace weft {

Convolution::Convolution(const Builder& builder, const std::string& name, int64_t channels,
                         int64_t taps, bool bias) {
  const int64_t own = builder.share_of(channels, "channels"), first = builder.place.tp() * own;
  const Weight filters{builder.prefix + name + ".weight", channels, taps, Weight::Form::kDepthwise};
  filters_ = builder.add({.rows = own,
                          .cols = taps,
                          .pieces = {{filters, first, 0, own, taps}},
                          .stddev = builder.config.init_stddev,
                          .placement = Placement::kSplit});
  cache_ = builder.add_cache(own);
  if (!bias) return;
  const Weight biases{builder.prefix + name + ".bias", 1, channels, Weight::Form::kVector};
  bias_ = builder.add(
      {.cols = own, .pieces = {{biases, 0, first, 1, own}}, .placement = Placement::kSplit});
}

Var Convolution::operator()(const Var& input) const {
  const Var x = contiguous(input);
  const Pass& pass = x.pass();
  const Rows& rows = x.rows();
  Var y = x.with(rows.matrix(x.cols()));
  ops::Convolve op{.in = x.value(),
                   .positions = pass.inputs.positions,
                   .filters = pass.weights.value(filters_),
                   .bias = pass.weights.value(bias_),
                   .out = y.value()};
  if (pass.cache != nullptr) {
    op.capacity = pass.cache->capacity;
    op.slots = pass.inputs.slots;
    op.cache = pass.cache->tensors[cache_];
  }
  rows.run(op);

  y.on_backward(Saves::kValues, [this, &pass, rows, in = x.value(),
                                 to_x = x.gradient()](const Gradient& grad) {
    Tensor result = rows.matrix(in.cols);
    rows.run(ops::ConvolveBackward{in, pass.inputs.positions, pass.weights.value(filters_),
                                   grad.values, result, pass.weights.grad(filters_)});
    if (const Tensor grad_bias = pass.weights.grad(bias_))
      rows.run(ops::ColumnSum{grad.values, grad_bias});
    to_x->add({std::move(result)});
  });
  return y;
}

}  // namespace weft
