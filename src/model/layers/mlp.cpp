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

// Whether the activation rounds what it computes and what it saves.
bool is_in_fp8(const LinearCall& up, const LinearCall& down) {
  return up.takes_converted() && down.takes_converted();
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
    return sum_over_ranks(apply(all, up_.is_adapted() ? all.saved_by_recipe() : all.saved(), {}));
  });
}

Var Mlp::apply(const Var& x, SavedValue input, const Tensor& groups) const {
  const TapeScope scope(x.pass(), groups ? "experts" : "mlp");
  const Rows& rows = x.rows();
  const bool needs_result = x.pass().tape.needs_result(Saves::kValues);
  LinearCall up(up_, x, groups), down(down_, x, groups);

  // What lives longest is allocated first, which leaves fewer holes in the arena.
  Tensor result = needs_result ? rows.matrix(down_.outputs()) : Tensor();
  ops::Rounding rounded_hidden, saved;
  if (is_in_fp8(up, down)) {
    if (x.pass().tape.records()) saved = up.rounding(Role::kOutput);
    rounded_hidden = down.rounding(Role::kInput);
  }
  const Tensor preactivation = rows.matrix(up_.outputs());  // [tokens, gate | up]
  if (needs_result || down.needs_preparing()) {
    const Tensor hidden = rows.matrix(intermediate_);
    const ops::Activation plain{activation_, preactivation, hidden};
    up.multiply(up.prepare(x.value()), preactivation,
                is_in_fp8(up, down) ? ops::Epilogue(ops::Fp8Activation{plain, rounded_hidden, saved,
                                                                       down.needs_input()})
                                    : plain);
    const ops::Matmul matmul = down.prepare(hidden);
    if (needs_result) down.multiply(matmul, result);
  } else {
    up.multiply(up.prepare(x.value()), preactivation);
  }
  const Operand kept{is_in_fp8(up, down) ? Tensor() : preactivation, saved.out};

  Var y = x.with(std::move(result));
  y.gradient()->wants_column_sums = down.wants_column_sums();
  if (!up.needs_input()) input = nullptr;
  y.on_backward(Saves::kValues, [=, this, to_x = x.gradient()](const Gradient& grad) mutable {
    backward(rows, up, down, grad, kept, input, *to_x);
  });
  return y;
}

// One pass turns the preactivation into its gradient, and the hidden values' gradient back into the
// hidden values, which the weight's gradient needs. In fp8 it may run twice, so it overwrites
// neither.
void Mlp::backward(const Rows& rows, LinearCall& up, LinearCall& down, const Gradient& grad,
                   const Operand& preactivation, const SavedValue& input,
                   GradientSlot& to_x) const {
  const bool in_fp8 = is_in_fp8(up, down);
  const Gradient grad_up{in_fp8 ? rows.matrix(up_.outputs()) : preactivation.values,
                         column_sums_if(up.wants_column_sums() && !in_fp8, rows, up_.outputs())};
  {
    ops::ActivationBackward plain{.kind = activation_,
                                  .in = grad_up.values,
                                  .grad_out = rows.matrix(intermediate_),
                                  .grad_in = grad_up.values,
                                  .grad_in_sum = grad_up.column_sums};
    if (down.needs_input()) plain.out = in_fp8 ? rows.matrix(intermediate_) : plain.grad_out;
    down.input_gradient(
        grad.values,
        {.out = plain.grad_out,
         .epilogue = in_fp8 ? ops::Epilogue(ops::Fp8ActivationBackward{
                                  plain, up.rounding(Role::kGradient), preactivation.converted,
                                  up.needs_gradient()})
                            : plain});
    up.add_input_gradient(grad_up.values, to_x);
    down.parameter_gradients(grad, plain.out);
  }
  up.parameter_gradients(grad_up, input ? input() : Tensor());
}

}  // namespace weft
