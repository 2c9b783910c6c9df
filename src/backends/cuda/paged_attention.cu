// The plain kernel of PagedAttention, for fp32 and for heads that the tensor cores don't take. It
// has a block for each query head of each token, and where those are too few to fill the GPU, for
// each of several splits of its keys.

#include <cfloat>

#include "backends/cuda/cache_pages.cuh"
#include "backends/cuda/fast_paths.h"

namespace weft::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMostDim = 512;

template <class T, int N>
struct Problem {
  ops::Heads heads;
  Matrix<T> q, out, sinks;
  CachePages<T> cache;
  const int32_t *starts, *positions;
  int64_t sequences;
  float* partials;  // [tokens, heads, splits, value dim + 2]: sums, then their peak and total.
};

template <class T, int N>
__global__ void __launch_bounds__(kThreads) attend_kernel(Problem<T, N> p) {
  __shared__ float query[kMostDim], weights[kThreads],
      joined[kThreads * N > kMostDim ? kThreads * N : kMostDim];
  const int64_t token = blockIdx.x;
  const int head = blockIdx.y, key_dim = p.heads.dim, dim = p.heads.v_dim();
  const int kv_head = head / p.heads.group();
  const int64_t sequence = ops::sequence_of(p.starts, p.sequences, token);
  const int end = p.positions[token] + 1;
  const auto cached = [&](int position, int col) {
    const T* row = p.cache.row_at(sequence, kv_head, position);
    return unpack(*reinterpret_cast<const Packed<T, N>*>(row + col));
  };
  for (int i = threadIdx.x; i < key_dim; i += kThreads)
    query[i] = static_cast<float>(p.q(token, head * key_dim + i));
  __syncthreads();

  // For the values, teams of threads lie across a head, and take turns at the keys.
  constexpr int kOwn = N == 1 ? kMostDim / kThreads : 1;
  const int across = min(dim / N, kThreads), teams = kThreads / across, team = threadIdx.x / across;
  const int own_col = threadIdx.x % across * N;
  Floats<N> sums[kOwn] = {};
  const bool has_sink = p.sinks && blockIdx.z == 0;
  float peak = has_sink ? static_cast<float>(p.sinks(0, head)) : -FLT_MAX, total = has_sink ? 1 : 0;
  for (int first = ops::first_visible(end - 1, p.heads.window) + blockIdx.z * kThreads; first < end;
       first += gridDim.z * kThreads) {
    const int count = min(kThreads, end - first);
    float score = -INFINITY;
    if (threadIdx.x < count) {
      score = 0;
#pragma unroll 8
      for (int c = 0; c < key_dim; c += N) {
        const Floats<N> key = cached(first + threadIdx.x, c);
        for (int i = 0; i < N; ++i) score += key[i] * query[c + i];
      }
      score = p.heads.score(score);
    }
    const float before = peak;
    peak = fmaxf(peak, across_row<Larger>(score));
    const float fade = expf(before - peak);
    weights[threadIdx.x] = expf(score - peak);
    total = total * fade + across_row(weights[threadIdx.x]);
    for (int o = 0; o < kOwn; ++o) {
      const int col = own_col + o * kThreads;
      if (team >= teams || col >= dim) continue;
      for (int i = 0; i < N; ++i) sums[o][i] *= fade;
#pragma unroll 8
      for (int j = team; j < count; j += teams) {
        const Floats<N> value = cached(first + j, key_dim + col);
        for (int i = 0; i < N; ++i) sums[o][i] += weights[j] * value[i];
      }
    }
  }

  for (int o = 0; o < kOwn; ++o) {
    const int col = own_col + o * kThreads;
    for (int i = 0; i < N && team < teams && col < dim; ++i)
      joined[team * dim + col + i] = sums[o][i];
  }
  __syncthreads();
  float* partial = p.partials + ((token * gridDim.y + head) * gridDim.z + blockIdx.z) * (dim + 2);
  for (int c = threadIdx.x; c < dim; c += kThreads) {
    float sum = 0;
    for (int t = 0; t < teams; ++t) sum += joined[t * dim + c];
    if (gridDim.z == 1) {
      p.out(token, head * dim + c) = sum / total;
    } else {
      partial[c] = sum;
    }
  }
  if (gridDim.z > 1 && threadIdx.x == 0) partial[dim] = peak, partial[dim + 1] = total;
}

template <class T, int N>
void attend(Device& device, const ops::PagedAttention& op) {
  const int64_t pairs = op.q.rows * op.heads.query_heads, dim = op.heads.v_dim();
  // Joining splits is one more launch, which two rounds of keys don't repay.
  const int64_t rounds = ceil_div(op.context, kThreads);
  const int64_t splits =
      rounds <= 2 ? 1 : std::min(rounds, ceil_div(2 * device.multiprocessors(), pairs));
  const Problem<T, N> p{
      op.heads,
      op.q,
      op.out,
      op.sinks,
      CachePages<T>(op),
      op.sequences.starts.data<int32_t>(),
      op.positions.data<int32_t>(),
      op.sequences.count(),
      reinterpret_cast<float*>(device.workspace(splits > 1 ? pairs * splits * (dim + 2) * 4 : 0))};
  store_in_cache<T, N>(device, op, 0);
  attend_kernel<<<dim3(op.q.rows, op.heads.query_heads, splits), kThreads, 0, device.stream()>>>(p);
  if (splits == 1) return;
  for_each_pack<1>(device, pairs, dim, [=] __device__(int64_t pair, int64_t c) {
    const float* partials = p.partials + pair * splits * (dim + 2);
    float peak = -FLT_MAX, sum = 0, total = 0;
    for (int64_t s = 0; s < splits; ++s) peak = fmaxf(peak, partials[s * (dim + 2) + dim]);
    for (int64_t s = 0; s < splits; ++s, partials += dim + 2) {
      sum += expf(partials[dim] - peak) * partials[c];
      total += expf(partials[dim] - peak) * partials[dim + 1];
    }
    p.out.data[pair * dim + c] = sum / total;
  });
}

}  // namespace

void run_plain_kernel(Device& device, const ops::PagedAttention& op) {
  require_at_most(std::max(op.heads.dim, op.heads.v_dim()), kMostDim, "the width of a head");
  with_packs({op.q, op.k, op.v, op.cache, op.q.slice_cols(0, op.heads.dim),
              op.v.slice_cols(0, op.heads.v_dim())},
             [&]<class T, int N>() { attend<T, N>(device, op); });
}

}  // namespace weft::cuda
