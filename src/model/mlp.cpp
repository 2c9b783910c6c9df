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

// In bf16 the activation joins the product before it, and in fp8 the rounding after it.
Tensor Mlp::expand(const Step& step, const Tensor& x, Saved& saved, ops::Pointwise& left) const {
  saved.inner = step.rows(up_.outputs());
  const ops::Activation activation{activation_, saved.inner, step.rows(hidden_)};
  ops::Pointwise after;
  (down_.in_fp8() ? left : after) = activation;
  up_.forward(step, x, saved.up, {.after = after, .out = saved.inner});
  return activation.out;
}

Tensor Mlp::forward(const Step& step, const Tensor& x, Saved& saved, const Tensor& groups) const {
  const Scope scope(step.backend, groups ? "experts" : "mlp");
  saved.up.groups = saved.down.groups = groups;
  Linear::Neighbours next;
  const Tensor hidden = expand(step, x, saved, next.before);
  Tensor y = down_.forward(step, hidden, saved.down, next);
  saved.down.in = {};
  return y;
}

void Mlp::replay(const Step& step, const Tensor& x, Saved& saved) const {
  const Scope scope(step.backend, "mlp");
  if (!down_.is_adapted() && !down_.in_fp8()) {
    saved.inner = up_.forward(step, x, saved.up);
    return;
  }
  ops::Pointwise left;
  const Tensor hidden = expand(step, x, saved, left);
  down_.remember(step, hidden, saved.down, left);
  saved.down.in = {};
}

Tensor Mlp::backward(const Step& step, const Gradient& grad, Saved saved,
                     const Tensor& into) const {
  const Scope scope(step.backend, saved.up.groups ? "experts" : "mlp");
  // One pass turns `inner` into its gradient, and the hidden values' gradient back into them.
  const Tensor hidden = saved.down.in = step.rows(hidden_);
  const Gradient grad_inner{saved.inner,
                            step.column_sums(saved.inner.cols, up_.learns_bias() && !up_.in_fp8())};
  Linear::Neighbours of_down{.out = hidden}, of_up{.out = into};
  (up_.in_fp8() ? of_up.before : of_down.after) =
      ops::ActivationBackward{.kind = activation_,
                              .in = saved.inner,
                              .grad_out = hidden,
                              .grad_in = grad_inner.values,
                              .out = down_.needs_input() ? hidden : Tensor(),
                              .grad_in_sum = grad_inner.column_sums};
  down_.input_gradient(step, grad, saved.down, of_down);
  Tensor grad_x = up_.input_gradient(step, grad_inner, saved.up, of_up, static_cast<bool>(into));
  down_.parameter_gradients(step, grad, saved.down);
  up_.parameter_gradients(step, grad_inner, saved.up);
  return grad_x;
}

}  // namespace weft
