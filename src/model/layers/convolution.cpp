#include "model/layers/convolution.h"

namespace weft {
namespace {

// The ranks take channels in runs of eight where they can, which the fast kernels load at once.
int64_t channel_runs(const LinearSpec::Module& module, const Layout& layout) {
  const int64_t channels = std::reduce(module.parts.begin(), module.parts.end()) / layout.tp;
  return channels % 8 == 0 && channels / 8 >= layout.cp ? channels / 8 : channels;
}

}  // namespace

Convolution::Convolution(const Builder& builder, const LinearSpec::Module& channels, int64_t taps,
                         bool bias, bool silu)
    : share_(builder.place, channel_runs(channels, builder.place.layout)), silu_(silu) {
  const ModuleShare share({.split = LinearSpec::Split::kOutputs}, channels, builder.place);
  builder.description.mixers.push_back({share.outputs, "channels of a convolution"});
  const std::string name = builder.prefix + channels.name;
  Parameter filters{
      .rows = 0, .stddev = builder.config.init_stddev, .placement = Placement::kSplit};
  share.add_rows(filters, {name + ".weight", share.all_outputs, taps, Weight::Form::kDepthwise}, 0,
                 taps);
  filters_ = builder.add(std::move(filters));
  state_ = builder.add_cache({.width = taps * share.outputs, .is_state = true});
  if (!bias) return;
  Parameter biases{.cols = share.outputs, .placement = Placement::kSplit};
  share.add_biases(biases, name);
  bias_ = builder.add(std::move(biases));
}

Var Convolution::operator()(const Var& x) const {
  return share_.to_tokens(convolve(share_.to_heads(x)));
}

Var Convolution::convolve(const Var& x) const {
  const Pass& pass = x.pass();
  const Rows& rows = x.rows();
  Var y = x.with(rows.matrix(x.cols()));
  ops::Convolve op{.silu = silu_,
                   .in = x.value(),
                   .positions = pass.inputs.all_positions,
                   .filters = share_.rows_of(pass.weights.value(filters_)),
                   .bias = share_.columns_of(pass.weights.value(bias_)),
                   .out = y.value()};
  if (pass.cache != nullptr) {
    op.slots = pass.inputs.slots;
    op.recent = pass.cache->layers[state_].values;
  }
  rows.run(op);

  y.on_backward(Saves::kValues,
                [this, &pass, rows, in = x.value(), to_x = x.gradient()](const Gradient& grad) {
                  const ops::ConvolveBackward backward{
                      .silu = silu_,
                      .in = in,
                      .positions = pass.inputs.all_positions,
                      .filters = share_.rows_of(pass.weights.value(filters_)),
                      .bias = share_.columns_of(pass.weights.value(bias_)),
                      .grad = grad.to_overwrite(rows),
                      .grad_in = to_x->room(),
                      .grad_filters = share_.rows_of(pass.weights.grad(filters_)),
                      .grad_bias = share_.columns_of(pass.weights.grad(bias_))};
                  rows.run(backward);
                  to_x->add({backward.grad_in});
                });
  return y;
}

}  // namespace weft
