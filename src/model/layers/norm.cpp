#include "model/layers/norm.h"

#include "model/tape/shapes.h"

namespace weft {

Norm::Norm(const Builder& builder, const std::string& name, const NormSpec& spec, int64_t width,
           Placement placement, const char* gain)
    : name_(name),
      spec_(spec),
      weight_(builder.add_vector(name + gain, width, 1 - spec.weight_offset, placement)) {
  if (spec.kind == ops::NormKind::kLayer)
    bias_ = builder.add_vector(name + ".bias", width, 0, placement);
}

Tensor Norm::normalize(const Pass& pass, const Rows& rows, const Var::Terms& terms,
                       Tensor& stats) const {
  Tensor out = rows.matrix(terms.base.cols);
  if (!stats) stats = rows.matrix(2, DType::kF32);
  rows.run(ops::Norm{.kind = spec_.kind,
                     .eps = spec_.eps,
                     .in = terms.base,
                     .addend = terms.update,
                     .sum = terms.sum,
                     .weight = pass.weights.value(weight_),
                     .bias = pass.weights.value(bias_),
                     .out = out,
                     .stats = stats,
                     .weight_offset = spec_.weight_offset});
  return out;
}

Var Norm::operator()(const Var& input) const {
  Pass& pass = input.pass();
  const TapeScope scope(pass, name_);
  const Var x = contiguous(input);
  const Rows& rows = x.rows();
  Tensor stats;
  Var y = x.with(normalize(pass, rows, x.take_terms(), stats));

  // A replay's values are about to be used, so there is no memory to gain by a recipe.
  if (pass.tape.records() && !pass.tape.is_replay()) {
    y.set_recipe([this, &pass, rows, in = x.value(), stats]() mutable {
      const Scope again(*rows.backend, name_);
      return normalize(pass, rows, {in}, stats);
    });
  }
  y.on_backward(Saves::kValues, [this, &pass, rows, in = x.value(), stats,
                                 to_x = x.gradient()](const Gradient& grad) {
    Gradient result{grad.may_overwrite() ? grad.values : rows.matrix(in.cols),
                    column_sums_if(to_x->wants_column_sums, rows, in.cols)};
    rows.run(ops::NormBackward{.kind = spec_.kind,
                               .in = in,
                               .weight = pass.weights.value(weight_),
                               .stats = stats,
                               .grad_out = grad.values,
                               .grad_residual = to_x->take().values,
                               .grad_in = result.values,
                               .grad_weight = pass.weights.grad(weight_),
                               .grad_bias = pass.weights.grad(bias_),
                               .grad_in_sum = result.column_sums,
                               .weight_offset = spec_.weight_offset});
    to_x->add(std::move(result));
  });
  return y;
}

}  // namespace weft
