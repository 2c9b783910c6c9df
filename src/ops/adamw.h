#pragma once

#include "kernels/launch.h"
#include "ops/signature.h"

namespace weft::ops {

// One AdamW step as PyTorch defines it. The complements are formed in double, where they are exact.
struct AdamWRule {
  float beta1, beta2, rest1, rest2;  // rest = 1 - beta
  float eps;
  float keep;             // 1 - lr * weight_decay
  float step_size;        // lr / (1 - beta1^t)
  float root_correction;  // 1 / sqrt(1 - beta2^t)
  float grad_scale;       // From clipping.

  template <class T>
  WEFT_SCALAR void advance(T grad, T& mean, T& variance) const {
    grad *= grad_scale;
    mean = beta1 * mean + rest1 * grad;
    variance = beta2 * variance + rest2 * grad * grad;
  }
  template <class T>
  WEFT_SCALAR void apply(T grad, T& weight, T& mean, T& variance) const {
    advance(grad, mean, variance);
    weight = weight * keep - step_size * mean / (std::sqrt(variance) * root_correction + eps);
  }
};

// Updates master, mean and variance, and leaves grad zero for the next step. All are fp32 [1, n].
struct AdamW {
  AdamWRule rule{};
  Tensor master, grad, mean, variance;
  Tensor compute_weights;  // Optional, bf16: the new weights, for the matmuls.

  Signature signature() {
    return {"adamw",
            {shaped("master", master, kUpdate, kF32, 1, master.cols),
             like("grad", grad, kUpdate, master), like("mean", mean, kUpdate, master),
             like("variance", variance, kUpdate, master),
             optional(shaped("compute_weights", compute_weights, kWrite, kBF16, 1, master.cols))},
            elements(master)};
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher>
void launch(Launcher& launcher, const ops::AdamW& op) {
  const TypedView<float> master = op.master, grad = op.grad, mean = op.mean, variance = op.variance;
  const View compute_weights = op.compute_weights;
  const ops::AdamWRule rule = op.rule;
  for_each_element(launcher, 1, op.master.cols, [=] WEFT_DEVICE(int64_t, int64_t i) {
    rule.apply(grad[i], master[i], mean[i], variance[i]);
    grad[i] = 0;
    if (compute_weights) compute_weights.put(0, i, master[i]);
  });
}

}  // namespace weft::kernels
