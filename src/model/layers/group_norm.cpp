#include "model/layers/group_norm.h"

namespace weft {

Var GroupNorm::operator()(const Var& x, const std::optional<Var>& gate) const {
  const Pass& pass = x.pass();
  const Rows& rows = x.rows();
  ops::GroupNorm op{.eps = eps,
                    .gates_first = gates_first,
                    .in = x.value(),
                    .gate = gate ? gate->value() : Tensor(),
                    .weight = pass.weights.value(weight),
                    .scales = rows.matrix(x.cols() / dim, DType::kF32),
                    .out = rows.matrix(x.cols())};
  rows.run(op);

  Var y = x.with(std::exchange(op.out, {}));
  op.weight = {};  // Under FSDP it is gathered again, into other memory.
  y.on_backward(Saves::kValues,
                [this, &pass, rows, op, to_x = x.gradient(),
                 to_gate = gate ? gate->gradient() : nullptr](const Gradient& grad) {
                  ops::GroupNormBackward backward{op, grad.values, to_x->room(),
                                                  to_gate ? to_gate->room() : Tensor(),
                                                  pass.weights.grad(weight)};
                  backward.forward.weight = pass.weights.value(weight);
                  rows.run(backward);
                  to_x->add({backward.grad_in});
                  if (to_gate) to_gate->add({backward.grad_gate});
                });
  return y;
}

}  // namespace weft
