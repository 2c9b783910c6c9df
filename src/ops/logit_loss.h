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

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher, class Run>
void launch(Launcher& /*launcher*/, const ops::LogitLoss& op, const Run& run) {
  run(op.matmul());
  run(op.loss);
  run(ops::Fill{op.factors, 1});
}

}  // namespace weft::kernels
