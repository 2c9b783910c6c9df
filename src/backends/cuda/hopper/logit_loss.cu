// The loss as the epilogue of the head's matmul, so that no pass reads the logits.
//
// A softmax usually subtracts a row's largest logit, which no tile knows. Here the target's logit,
// which is quick to find beforehand, takes its place. The matmul stores the others' exponentials,
// and their sum is both what the loss needs and minus the target's own entry. bf16 has fp32's
// range, so only a loss of over 80 overflows. Such a row is computed again, slowly.

#include "backends/cuda/hopper/matmul.h"
#include "backends/cuda/hopper/matmul_kernel.cuh"

namespace weft::cuda::hopper {
namespace {

// The target's exponential is 2 to this power, and the others' sum may reach kLargestSum. That
// leaves a factor's products with the gradient and with `hidden` well within range.
constexpr float kTargetPower = -50, kLargestSum = 0x1p70F;
constexpr int kWarps = 32;  // In a block of the small kernels. Each has a row.

struct alignas(8) Target {
  int id;
  float logit;
};

struct Softmax {
  Rows hidden, table, exponentials;
  int rows, width, vocab;
  float cap, inverse_cap;
  const int32_t* targets;
  const float* weights;
  float *losses, *factors;
  float (*sums)[32];  // Of each row's exponentials, in parts.
  Target* found;      // For each row.

  __device__ float capped(float logit) const {
    return cap > 0 ? fast_capped(cap, inverse_cap, logit) : logit;
  }
  // By a warp.
  __device__ float logit(int row, int id) const {
    float sum = 0;
#pragma unroll 4
    for (int col = threadIdx.x % 32 * 8; col < width; col += 32 * 8)
      sum += (hidden.load(row, col) * table.load(id, col)).sum();
    return capped(across_warp(sum));
  }
  // The target's exponential is 2^power, and those of the other ids add up to `others`.
  __device__ void conclude(int row, float power, float others) const {
    const float own = exp2f(power), ratio = others / own;
    losses[row] = ratio < kLargestSum ? log1pf(ratio) : logf(others) - power / kLog2E;
    if (weights == nullptr) return;
    exponentials(row, targets[row]) = -others * cap_slope(inverse_cap, found[row].logit);
    factors[row] = weights[row] / (own + others);
  }
};

__global__ void __launch_bounds__(32 * kWarps) target_kernel(const __grid_constant__ Softmax s) {
  const int row = blockIdx.x * kWarps + threadIdx.x / 32;
  take_turn();
  if (row >= s.rows) return;
  const float logit = s.logit(row, s.targets[row]);
  s.sums[row][threadIdx.x % 32] = 0;
  if (threadIdx.x % 32 == 0) s.found[row] = {s.targets[row], logit};
}

// A shuffle takes hundreds of cycles while matmuls run, so each lane adds to a sum of its own.
template <bool kCapped>
struct Exponentiate {
  static constexpr int kParts = 1, kInFlight = 11, kLongerThan = 0;
  static constexpr Sums kSums = Sums::kNone;
  Softmax s;

  __device__ void prefetch(int, int) const {}
  __device__ Target fetch(int row, int) const { return s.found[row]; }
  __device__ Floats<8> finish(Spot at, Target target, const Pack* results) const {
    Floats<8> logits = unpack(results[0]), terms;
    const float shift = kTargetPower - kLog2E * target.logit;
    // A bit for each column that is the target or padding. These shifts give 0 from 32 on.
    const unsigned left_out = __funnelshift_lc(0, 1, target.id - at.col) |
                              __funnelshift_lc(0, ~0U, max(s.vocab - at.col, 0));
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (kCapped) logits[i] = fast_capped(s.cap, s.inverse_cap, logits[i]);
      terms[i] = power_of_two(left_out >> i & 1 ? -INFINITY : kLog2E * logits[i] + shift);
    }
    add_to(s.sums[min(at.row, s.rows - 1)][threadIdx.x % 32], at.exists ? terms.sum() : 0);
#pragma unroll
    for (int i = 0; i < 8 && kCapped; ++i) terms[i] *= cap_slope(s.inverse_cap, logits[i]);
    at.store(s.exponentials, pack<Bf16>(terms));
    return {};
  }
};

// By the whole block, with the row's largest logit in the target's place.
__device__ void repeat_row(const Softmax& s, int row) {
  for (int id = threadIdx.x / 32; id < s.vocab; id += kWarps) {
    const float logit = s.logit(row, id);
    if (threadIdx.x % 32 == 0) s.exponentials(row, id) = logit;
  }
  __syncthreads();
  float peak = -INFINITY, others = 0;
  for (int id = threadIdx.x; id < s.vocab; id += blockDim.x)
    peak = fmaxf(peak, s.exponentials(row, id));
  peak = across_row<Larger>(peak);
  for (int id = threadIdx.x; id < s.vocab; id += blockDim.x) {
    const float logit = s.exponentials(row, id);
    const float term = id == s.targets[row] ? 0 : fast_exp(logit - peak);
    s.exponentials(row, id) = term * cap_slope(s.inverse_cap, logit);
    others += term;
  }
  others = across_row(others);
  if (threadIdx.x == 0) s.conclude(row, kLog2E * (s.found[row].logit - peak), others);
}

__global__ void __launch_bounds__(32 * kWarps)
    conclusion_kernel(const __grid_constant__ Softmax s) {
  __shared__ bool overflows[kWarps];
  const int first = blockIdx.x * kWarps, warp = threadIdx.x / 32, row = first + warp;
  take_turn();
  const float others = across_warp(row < s.rows ? s.sums[row][threadIdx.x % 32] : 0);
  if (threadIdx.x % 32 == 0) {
    overflows[warp] = others > kLargestSum;
    if (row < s.rows && !overflows[warp]) s.conclude(row, kTargetPower, others);
  }
  __syncthreads();
  for (int i = 0; i < kWarps; ++i) {
    if (overflows[i]) repeat_row(s, first + i);
  }
}

}  // namespace

bool logit_loss(Device& device, const ops::LogitLoss& op) {
  const ops::CrossEntropy& loss = op.loss;
  const int64_t rows = op.hidden.rows;
  if (!takes(device, op.matmul()) || device.is_deterministic()) return false;
  auto* sums = reinterpret_cast<float(*)[32]>(
      device.workspace(rows * (32 * sizeof(float) + sizeof(Target))));
  const Softmax softmax{.hidden = op.hidden,
                        .table = op.table,
                        .exponentials = loss.logits,
                        .rows = static_cast<int>(rows),
                        .width = static_cast<int>(op.hidden.cols),
                        .vocab = static_cast<int>(loss.vocab),
                        .cap = loss.cap,
                        .inverse_cap = loss.cap > 0 ? 1 / loss.cap : 0,
                        .targets = loss.targets.data<int32_t>(),
                        .weights = loss.weights.data<float>(),
                        .losses = loss.losses.data<float>(),
                        .factors = op.factors.data<float>(),
                        .sums = sums,
                        .found = reinterpret_cast<Target*>(sums + rows)};
  const Grid by_rows{dim3(ceil_div(rows, kWarps)), 32 * kWarps};
  launch_dependent(device, target_kernel, by_rows, softmax);
  if (loss.cap > 0) {
    launch_matmul<Form<false, false>>(device, {op.matmul()}, Exponentiate<true>{softmax});
  } else {
    launch_matmul<Form<false, false>>(device, {op.matmul()}, Exponentiate<false>{softmax});
  }
  launch_dependent(device, conclusion_kernel, by_rows, softmax);
  return true;
}

}  // namespace weft::cuda::hopper
