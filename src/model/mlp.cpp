#include "model/mlp.h"

#include <utility>

namespace weft {
namespace {

using Split = LinearSpec::Split;

std::vector<LinearSpec::Module> modules(const std::vector<std::string>& prefixes,
                                        const std::vector<std::string>& names, int64_t outputs) {
  std::vector<LinearSpec::Module> result;
  for (const std::string& prefix : prefixes) {
    for (const std::string& name : names) result.push_back({prefix + name, {outputs}});
  }
  return result;
}

}  // namespace

Mlp::Mlp(const Builder& builder, const MlpNames& names, int64_t inner)
    : Mlp(builder, names, inner, {""}, 0) {}

Mlp::Mlp(const Builder& builder, const MlpNames& names, int64_t inner,
         const std::vector<std::string>& prefixes, int64_t experts)
    : activation_(builder.config.activation),
      hidden_(inner / builder.place.layout.tp),
      up_(builder, {modules(prefixes, names.up, inner), builder.config.width, Split::kOutputs,
                    builder.config.mlp_bias, experts}),
      down_(builder, {modules(prefixes, {names.down}, builder.config.width), inner, Split::kInputs,
                      builder.config.mlp_bias, experts}) {}

Tensor Mlp::activate(const Step& step, const Tensor& inner) const {
  Tensor hidden = step.rows(hidden_);
  step.run(ops::Activation{activation_, inner, hidden});
  return hidden;
}

Tensor Mlp::forward(const Step& step, const Tensor& x, Saved& saved, const Tensor& groups) const {
  const Scope scope(step.backend, groups ? "experts" : "mlp");
  saved.up.groups = saved.down.groups = groups;
  saved.inner = up_.forward(step, x, saved.up);
  Tensor y = down_.forward(step, activate(step, saved.inner), saved.down);
  saved.down.in = {};
  return y;
}

void Mlp::replay(const Step& step, const Tensor& x, Saved& saved) const {
  const Scope scope(step.backend, "mlp");
  saved.inner = up_.forward(step, x, saved.up);
  if (down_.is_adapted()) down_.remember(step, activate(step, saved.inner), saved.down);
}

Tensor Mlp::backward(const Step& step, const Gradient& grad, Saved saved,
                     const Tensor& into) const {
  const Scope scope(step.backend, saved.up.groups ? "experts" : "mlp");
  // One pass turns `inner` into its gradient, and the hidden values' gradient back into them.
  saved.down.in = down_.input_gradient(step, grad.values, saved.down);
  const Gradient grad_inner{saved.inner, step.column_sums(saved.inner.cols, up_.learns_bias())};
  step.run(ops::ActivationBackward{.kind = activation_,
                                   .in = saved.inner,
                                   .grad_out = saved.down.in,
                                   .grad_in = grad_inner.values,
                                   .out = down_.learns() ? saved.down.in : Tensor(),
                                   .grad_in_sum = grad_inner.column_sums});
  down_.parameter_gradients(step, grad, std::exchange(saved.down, {}));
  return up_.backward(step, grad_inner, std::move(saved.up), into);
}

}  // namespace weft
