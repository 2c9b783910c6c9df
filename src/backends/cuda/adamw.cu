#include "backends/cuda/kernel.cuh"

namespace weft::cuda {

bool execute(Device& device, const ops::AdamW& op) {
  constexpr int N = 4;
  if (!can_pack({op.master, op.grad, op.mean, op.variance, op.compute_weights}, N)) return false;
  const Matrix<float, N> master = op.master, grads = op.grad, means = op.mean,
                         variances = op.variance;
  const Matrix<Bf16, N> compute_weights = op.compute_weights;
  for_each_pack<N>(device, 1, op.master.cols, [=, rule = op.rule] __device__(int64_t, int64_t c) {
    const Floats<N> grad = grads.load(0, c);
    Floats<N> weight = master.load(0, c), mean = means.load(0, c), variance = variances.load(0, c);
    for (int i = 0; i < N; ++i) rule.apply(grad[i], weight[i], mean[i], variance[i]);
    master.store(0, c, weight);
    means.store(0, c, mean);
    variances.store(0, c, variance);
    grads.store(0, c, {});
    if (compute_weights) compute_weights.store(0, c, weight);
  });
  return true;
}

}  // namespace weft::cuda
