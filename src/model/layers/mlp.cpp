#include "model/layers/mlp.h"

#include "model/tape/recompute.h"
#include "model/tape/tensor_parallel.h"

namespace weft {
namespace {

std::vector<LinearSpec::Module> modules_of(const std::vector<std::string>& prefixes,
                                           const std::vector<std::string>& names,
                                           const std::vector<int64_t>& parts) {
  std::vector<LinearSpec::Module> result;
  result.reserve(prefixes.size() * names.size());
  for (const std::string& prefix : prefixes) {
    for (const std::string& name : names) result.push_back({prefix + name, parts});
  }
  return result;
}

int64_t outer_width(const MlpSpec& spec, const ModelConfig& config) {
  return spec.width > 0 ? spec.width : config.width;
}

}  // namespace

Mlp::Mlp(const Builder& builder, const MlpSpec& spec, const std::vector<std::string>& prefixes,
         const Routing& routing)
    : activation_(spec.activation),
      intermediate_(builder.share_of(spec.intermediate,
                                     routing.experts > 0 ? "columns of an expert" : "MLP columns")),
      up_(builder,
          {modules_of(prefixes, spec.names.up, std::vector(spec.joined ? 2 : 1, spec.intermediate)),
           outer_width(spec, builder.config), LinearSpec::Split::kOutputs, spec.bias, routing}),
      down_(builder, {modules_of(prefixes, {spec.names.down}, {outer_width(spec, builder.config)}),
                      spec.intermediate, LinearSpec::Split::kInputs, spec.bias, routing}) {}

Var Mlp::operator()(const Var& x) const {
  return checkpointed(Recompute::kSelective, x, [this](const Var& own) {
    const Var all = gather_tokens(own);
    if (const int64_t tile = all.pass().mlp_tile; tile > 0 && tile < all.rows().capacity)
      return sum_over_ranks(in_tiles(all, [this](const Var& some) { return partial(some); }));
    // Under LoRA only a small matmul reads the input again, which isn't worth keeping it for.
    return sum_over_ranks(apply(all, up_.is_adapted() ? all.saved_by_recipe() : all.saved()));
  });
}

Var Mlp::apply(const Var& x, SavedValue input, const Tensor& groups, const Slot& to_dots) const {
  const TapeScope scope(x.pass(), groups ? "experts" : "mlp");
  const Rows& rows = x.rows();
  const bool needs_result = x.pass().tape.needs_result(Saves::kValues);
  LinearCall up(up_, x, groups), down(down_, x, groups);

  // What lives longest is allocated first, which leaves fewer holes in the arena.
  Tensor result = needs_result ? rows.matrix(down_.outputs()) : Tensor();
  const Saved saved = up.takes_converted() && down.takes_converted()
                          ? forward_in_fp8(x, up, down, result)
                          : forward(x, up, down, result);
  Var y = x.with(std::move(result));
  y.gradient()->wants_column_sums = down.wants_column_sums();
  if (!up.needs_input()) input = nullptr;
  y.on_backward(Saves::kValues, [=, this, to_x = x.gradient()](const Gradient& grad) mutable {
    const Gradient grad_up = saved.slopes.values
                                 ? backward_in_fp8(rows, up, down, grad, saved, *to_x)
                                 : backward(rows, up, down, grad, saved, *to_x, to_dots);
    up.parameter_gradients(grad_up, input ? input() : Tensor());
  });
  return y;
}

Mlp::Saved Mlp::forward(const Var& x, LinearCall& up, LinearCall& down,
                        const Tensor& result) const {
  const Tensor preactivation = x.rows().matrix(up_.outputs());
  if (result || down.needs_preparing() || hidden_replaces_up()) {
    const Tensor hidden =
        hidden_replaces_up() ? second_half(preactivation) : x.rows().matrix(intermediate_);
    up.multiply(up.prepare(x.value()), preactivation,
                ops::Activation{activation_, preactivation, hidden});
    const ops::Matmul matmul = down.prepare(hidden);
    if (result) down.multiply(matmul, result);
  } else {
    up.multiply(up.prepare(x.value()), preactivation);
  }
  return {.preactivation = preactivation};
}

// One pass turns the preactivation into its gradient. The weight's gradient needs the hidden
// values. It comes first if they were saved, and otherwise that pass puts them in place of their
// gradient.
Gradient Mlp::backward(const Rows& rows, LinearCall& up, LinearCall& down, const Gradient& grad,
                       const Saved& saved, GradientSlot& to_x, const Slot& to_dots) const {
  const bool has_hidden = hidden_replaces_up();
  Gradient grad_up{saved.preactivation,
                   column_sums_if(up.wants_column_sums(), rows, up_.outputs())};
  const Tensor hidden = rows.matrix(intermediate_);
  const ops::ActivationBackward activation{
      .kind = activation_,
      .in = saved.preactivation,
      .grad_out = hidden,
      .grad_in = grad_up.values,
      .out = down.needs_input() && !has_hidden ? hidden : Tensor(),
      .grad_in_sum = grad_up.column_sums,
      .dots = to_dots ? to_dots->room() : Tensor()};
  if (to_dots) rows.run(ops::Fill{activation.dots});
  ops::Matmul matmul = down.prepare_backward(grad.values);
  if (has_hidden) down.parameter_gradients(grad, second_half(saved.preactivation));
  down.input_gradient(grad.values, std::move(matmul), hidden, activation);
  if (!has_hidden) down.parameter_gradients(grad, hidden);
  up.add_input_gradient(grad_up.values, to_x);
  if (to_dots) to_dots->add({activation.dots});
  return grad_up;
}

Mlp::Saved Mlp::forward_in_fp8(const Var& x, LinearCall& up, LinearCall& down,
                               const Tensor& result) const {
  ops::Fp8Activation activation{.plain = {activation_}, .keeps = down.needs_input()};
  // What is saved is allocated first, and the hidden values are among that only for an adapter.
  if (x.pass().tape.records()) activation.slopes = up.rounding(Role::kSlopes);
  if (activation.keeps) activation.plain.out = x.rows().matrix(intermediate_);
  const Saved saved{.slopes = activation.slopes.out, .hidden = activation.plain.out};
  activation.result = down.rounding(Role::kInput);
  if (!activation.keeps) activation.plain.out = x.rows().matrix(intermediate_);
  activation.plain.in = x.rows().matrix(up_.outputs());

  up.multiply(up.prepare(x.value()), activation.plain.in, activation);
  const ops::Matmul matmul = down.prepare(activation.plain.out);
  if (result) down.multiply(matmul, result);
  return saved;
}

Gradient Mlp::backward_in_fp8(const Rows& rows, LinearCall& up, LinearCall& down,
                              const Gradient& grad, const Saved& saved, GradientSlot& to_x) const {
  Gradient grad_up{rows.matrix(up_.outputs())};
  const ops::Fp8ActivationBackward activation{rows.matrix(intermediate_), saved.slopes,
                                              grad_up.values, up.rounding(Role::kGradient),
                                              up.needs_gradient()};
  down.input_gradient(grad.values, down.prepare_backward(grad.values), activation.grad_out,
                      activation);
  up.add_input_gradient(grad_up.values, to_x);
  down.parameter_gradients(grad, saved.hidden);
  return grad_up;
}

}  // namespace weft
