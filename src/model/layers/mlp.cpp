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

// An activation between two matmuls is the prologue of the second if that takes one, and otherwise
// the epilogue of the first.
struct Fusion {
  Fusion(const ops::Pointwise& activation, const LinearCall& second) {
    if (second.takes_prologue()) {
      prologue = activation;
    } else {
      epilogue = activation;
    }
  }

  ops::Pointwise epilogue, prologue;
};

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
  const Tensor preactivation = rows.matrix(up_.outputs());  // [tokens, gate | up]
  if (needs_result || down.needs_preparing()) {
    const Tensor hidden = rows.matrix(intermediate_);
    const Fusion fusion(ops::Activation{activation_, preactivation, hidden}, down);
    up.multiply(up.prepare(x.value()), preactivation, fusion.epilogue);
    const ops::Matmul matmul = down.prepare(hidden, fusion.prologue);
    if (needs_result) down.multiply(matmul, result);
  } else {
    up.multiply(up.prepare(x.value()), preactivation);
  }

  Var y = x.with(std::move(result));
  y.gradient()->wants_column_sums = down.wants_column_sums();
  if (!up.needs_input()) input = nullptr;
  y.on_backward(Saves::kValues, [=, this, to_x = x.gradient()](const Gradient& grad) mutable {
    backward(rows, up, down, grad, preactivation, input, *to_x);
  });
  return y;
}

// One pass turns `preactivation` into its gradient, and the hidden values' gradient back into the
// hidden values, which the weight's gradient needs.
void Mlp::backward(const Rows& rows, LinearCall& up, LinearCall& down, const Gradient& grad,
                   const Tensor& preactivation, const SavedValue& input, GradientSlot& to_x) const {
  const Gradient grad_up{
      preactivation,
      column_sums_if(up.wants_column_sums() && !up.takes_prologue(), rows, preactivation.cols)};
  {
    const Tensor hidden = rows.matrix(intermediate_);
    const Fusion fusion(ops::ActivationBackward{.kind = activation_,
                                                .in = preactivation,
                                                .grad_out = hidden,
                                                .grad_in = grad_up.values,
                                                .out = down.needs_input() ? hidden : Tensor(),
                                                .grad_in_sum = grad_up.column_sums},
                        up);
    down.input_gradient(grad.values, {.out = hidden, .epilogue = fusion.epilogue});
    up.add_input_gradient(grad_up.values, to_x, fusion.prologue);
    down.parameter_gradients(grad, hidden);
  }
  up.parameter_gradients(grad_up, input ? input() : Tensor());
}

}  // namespace weft
