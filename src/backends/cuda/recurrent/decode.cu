// One token for each slot. A block holds a head's state in registers, so that it is read once and
// written once.

#include "backends/cuda/fast_paths.h"
#include "backends/cuda/kernel.cuh"

namespace weft::cuda {
namespace {

constexpr int kKeyDim = 128, kMostValueDim = 128;
constexpr int kBands = 8, kBandRows = kKeyDim / kBands, kWidth = 4;

struct DecodeStep {
  ops::RecurrentHeads heads;
  const int32_t *positions, *slots;
  kernels::View q, k, v, out;
  Matrix<float> log_decay, beta;
  Matrix<float, kWidth> states;
};

// Over the rows of one band.
struct BandSums {
  Floats<kWidth> by_q, by_k;  // qᵀ S and kᵀ S
  float qq, kk, qk;
};

// Thread (x, y) has kWidth columns of the y-th band of rows.
__global__ void __launch_bounds__(kBands* kMostValueDim / kWidth) decode_kernel(DecodeStep op) {
  __shared__ BandSums of_bands[kBands][kMostValueDim / kWidth];
  take_turn();
  const int t = blockIdx.x, head = blockIdx.y, dim = op.heads.value_dim, slot = op.slots[t];
  const int row = threadIdx.y * kBandRows, col = threadIdx.x * kWidth;
  const int first_key = head / op.heads.group() * kKeyDim + row;
  const int first = (head * kKeyDim + row) * dim + col;
  const bool goes_on = op.positions[t] > 0;

  Floats<kWidth> state[kBandRows] = {}, y;
  float q[kBandRows], k[kBandRows];
#pragma unroll
  for (int i = 0; i < kBandRows; ++i) {
    if (goes_on) state[i] = op.states.load(slot, first + i * dim);
    q[i] = op.q(t, first_key + i);
    k[i] = op.k(t, first_key + i);
  }
#pragma unroll
  for (int c = 0; c < kWidth; ++c) y[c] = op.v(t, head * dim + col + c);
  const float decay = expf(op.log_decay(t, head)), beta = op.beta(t, head);

  BandSums sums = {};
#pragma unroll
  for (int i = 0; i < kBandRows; ++i) {
    sums.by_q += state[i] * q[i];
    sums.by_k += state[i] * k[i];
    sums.qq += q[i] * q[i];
    sums.kk += k[i] * k[i];
    sums.qk += q[i] * k[i];
  }
  of_bands[threadIdx.y][threadIdx.x] = sums;
  __syncthreads();
  sums = {};
#pragma unroll
  for (const auto& band : of_bands) {
    const BandSums& other = band[threadIdx.x];
    sums.by_q += other.by_q;
    sums.by_k += other.by_k;
    sums.qq += other.qq;
    sums.kk += other.kk;
    sums.qk += other.qk;
  }

  float q_scale = 1, k_scale = 1;
  if (op.heads.delta_rule) {
    q_scale = 1 / sqrtf((sums.qq + ops::RecurrentHeads::kNormEps) * kKeyDim);
    k_scale = 1 / sqrtf(sums.kk + ops::RecurrentHeads::kNormEps);
    y += sums.by_k * (-decay * k_scale);
  }
  const Floats<kWidth> written = y * (beta * k_scale);
#pragma unroll
  for (int i = 0; i < kBandRows; ++i)
    op.states.store(slot, first + i * dim, state[i]* decay += written * k[i]);
  if (threadIdx.y > 0) return;
#pragma unroll
  for (int c = 0; c < kWidth; ++c)
    op.out.put(t, head * dim + col + c, q_scale * (decay * sums.by_q[c] + sums.qk * written[c]));
}

}  // namespace

bool run_decode_step(Device& device, const ops::LinearAttention& op) {
  const ops::Recurrence& in = op.in;
  const ops::RecurrentHeads& heads = in.heads;
  if (!op.states || in.sequences.count() != in.q.rows || heads.key_dim != kKeyDim ||
      heads.value_dim > kMostValueDim || heads.value_dim % kWidth != 0 ||
      !can_pack({op.states}, kWidth))
    return false;
  launch_dependent(device, decode_kernel,
                   {dim3(in.q.rows, heads.value_heads), dim3(heads.value_dim / kWidth, kBands)},
                   {heads, in.positions.data<int32_t>(), op.slots.data<int32_t>(), in.q, in.k, in.v,
                    op.out, in.log_decay, in.beta, op.states});
  return true;
}

}  // namespace weft::cuda
