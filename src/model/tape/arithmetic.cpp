#include "model/tape/arithmetic.h"

namespace weft {

Var operator+(const Var& x, const Var& update) {
  Var sum = x.pass().tape.needs_result(Saves::kNothing) ? Var::pending_sum(x, update) : x.with({});
  sum.gradient()->wants_column_sums = update.gradient()->wants_column_sums;
  sum.on_backward(Saves::kNothing,
                  [to_x = x.gradient(), to_update = update.gradient()](Gradient grad) {
                    grad.is_shared = true;
                    to_x->add({.values = grad.values, .is_shared = true});
                    to_update->add(std::move(grad));
                  });
  return sum;
}

Var operator*(const Var& a, const Var& b) {
  const Rows& rows = a.rows();
  Var y = a.with(rows.matrix(a.cols(), a.value().dtype));
  rows.run(ops::Multiply{a.value(), b.value(), y.value()});
  y.on_backward(Saves::kValues, [rows, of_a = a.value(), of_b = b.value(), to_a = a.gradient(),
                                 to_b = b.gradient()](const Gradient& grad) {
    for (const auto& [slot, other] : {std::pair(to_a, of_b), std::pair(to_b, of_a)}) {
      Tensor result = slot->room();
      rows.run(ops::Multiply{grad.values, other, result});
      slot->add({std::move(result)});
    }
  });
  return y;
}

Var scaled(const Var& x, float factor) {
  if (factor == 1) return x;
  const auto scale = [rows = x.rows(), factor](Tensor values) {
    rows.run(ops::Copy{.in = values, .out = values, .scale = factor});
    return values;
  };
  Var y = x.with(x.pass().tape.needs_result(Saves::kNothing) ? scale(x.value()) : Tensor());
  y.on_backward(Saves::kNothing,
                [scale, rows = x.rows(), to_x = x.gradient()](const Gradient& grad) {
                  to_x->add({scale(grad.to_overwrite(rows))});
                });
  return y;
}

Var scaled(const Var& x, const Parameter* factors, bool learn) {
  const Pass& pass = x.pass();
  const Rows& rows = x.rows();
  learn = learn && !factors->frozen;
  const Saves saves = learn ? Saves::kValues : Saves::kNothing;
  Var y = x.with(pass.tape.needs_result(saves) ? rows.matrix(x.cols()) : Tensor());
  const Tensor in = learn ? x.value() : Tensor();
  if (y.value()) {
    const Var::Terms terms = x.terms();
    rows.run(ops::Scale{terms.base, pass.weights.value(factors), y.value(), terms.update});
  }
  y.on_backward(saves, [=, &pass, to_x = x.gradient()](const Gradient& grad) {
    if (learn) rows.run(ops::ScaleGradient{in, grad.values, pass.weights.grad(factors)});
    Tensor result = grad.may_overwrite() ? grad.values : rows.matrix(grad.values.cols);
    rows.run(ops::Scale{grad.values, pass.weights.value(factors), result});
    to_x->add({std::move(result)});
  });
  return y;
}

Var gated(ops::Nonlinearity kind, const Var& gate, const Var& x) {
  const Rows& rows = x.rows();
  Var y = x.with(rows.matrix(x.cols()));
  rows.run(ops::Gate{kind, gate.value(), x.value(), y.value()});
  y.on_backward(
      Saves::kValues, [=, of_gate = gate.value(), of_x = x.value(), to_gate = gate.gradient(),
                       to_x = x.gradient()](const Gradient& grad) {
        const ops::GateBackward op{kind, of_gate, of_x, grad.values, to_gate->room(), to_x->room()};
        rows.run(op);
        to_gate->add({op.grad_gate});
        to_x->add({op.grad_in});
      });
  return y;
}

Var activated(ops::Nonlinearity kind, const Var& x) {
  const Rows& rows = x.rows();
  const Tensor& in = x.value();
  Var y = x.with(rows.matrix(in.cols, in.dtype));
  rows.run(ops::Activation{kind, in, y.value()});
  y.on_backward(Saves::kValues, [kind, rows, in, to_x = x.gradient()](const Gradient& grad) {
    Tensor result = rows.matrix(in.cols, in.dtype);
    rows.run(ops::ActivationBackward{kind, in, grad.values, result});
    to_x->add({std::move(result)});
  });
  return y;
}

}  // namespace weft
