#pragma once

#include "ops/cross_entropy.h"
#include "ops/matmul.h"
#include "ops/rows.h"

namespace weft::ops {

// The head's matmul, loss.logits = hidden · tableᵀ, and then `loss`, over a whole vocabulary.
//
// A row of the gradient is left as factors[i] * loss.logits[i]. A back end can then take the
// exponentials as the matmul gives them, before it knows their sum.
struct LogitLoss {
  Tensor hidden, table;
  CrossEntropy loss;
  Tensor factors;  // fp32 [rows, 1]

  Matmul matmul() const { return {.a = hidden, .b = table, .out = loss.logits}; }

  Signature signature() {
    require(!loss.shards, "logit_loss: the vocabulary should be whole");
    Signature whole = loss.signature();
    whole.name = "logit_loss";
    whole.named("logits").access = kPrivate;
    whole.arguments.insert(
        whole.arguments.end(),
        {shaped("hidden", hidden, kRead, loss.logits.dtype, loss.logits.rows, hidden.cols),
         shaped("table", table, kRead, hidden.dtype, loss.logits.cols, hidden.cols),
         shaped("factors", factors, kPrivate, kF32, hidden.rows, 1)});
    whole.flops = 2 * elements(loss.logits) * static_cast<double>(hidden.cols);
    return whole;
  }
};

// Without a soft cap, the largest entry in a row of LogitLoss's gradient is its target's. In units
// of that entry, all rows suit one scale in fp8, and the entry itself is rounded exactly.
// Afterwards, a row of the gradient is factors[i] * multipliers[i] * gradient[i].
struct TargetUnits {
  Tensor gradient, targets;
  Tensor factors, multipliers;  // fp32 [rows, 1]

  Signature signature() {
    return {
        "target_units",
        {like("gradient", gradient, kRead, gradient), indices("targets", targets, gradient.rows),
         shaped("factors", factors, kUpdate, kF32, gradient.rows, 1),
         like("multipliers", multipliers, kWrite, factors)},
        elements(factors)};
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher, class Run>
void launch(Launcher& /*launcher*/, const ops::LogitLoss& op, const Run& run) {
  run(op.matmul());
  run(op.loss);
  run(ops::Fill{op.factors, 1});
}

template <class Launcher>
void launch(Launcher& launcher, const ops::TargetUnits& op) {
  const View gradient = op.gradient;
  const TypedView<int32_t> targets = op.targets;
  const TypedView<float> factors = op.factors, multipliers = op.multipliers;
  for_each_element(launcher, 1, op.gradient.rows, [=] WEFT_DEVICE(int64_t, int64_t r) {
    const float unit = fabsf(gradient(r, targets[r]));
    const bool is_zero = unit < 0x1p-120F;  // Its factor must not set the scale of other rows.
    factors[r] *= is_zero ? 0 : unit;
    multipliers[r] = is_zero ? 0 : 1 / unit;
  });
}

}  // namespace weft::kernels
