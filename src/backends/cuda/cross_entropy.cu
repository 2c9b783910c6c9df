// A block takes a row of logits.

#include <cfloat>

#include "backends/cuda/activation.cuh"
#include "backends/cuda/hopper/matmul.h"

namespace weft::cuda {
namespace {

constexpr int kThreads = 1024;
constexpr int kInFlight = 4;  // Loads that a thread starts before it uses the first.

template <class T, int N>
struct Loss {
  Matrix<T, N> logits;
  int vocab, cols;
  const int32_t* targets;
  const float *weights, *shards;
  int64_t shard_rows;
  float *losses, *stats;  // One of the two: for CrossEntropy, or for ShardLoss.
  int kept;               // Columns that stay in shared memory between the two passes.
  float cap;
};

template <class T>
__device__ float exp_for(float x) {
  return std::is_same_v<T, float> ? expf(x) : fast_exp(x);
}

template <class T>
__device__ float capped_for(float cap, float inverse_cap, float x) {
  if constexpr (std::is_same_v<T, float>) return ops::capped_logit(cap, x);
  return fast_capped(cap, inverse_cap, x);
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) loss_kernel(Loss<T, N> a) {
  extern __shared__ uint4 shared[];
  using Raw = typename Matrix<T, N>::Raw;
  Raw* kept = reinterpret_cast<Raw*>(shared);
  const int apart = blockDim.x * N;
  const int64_t row = blockIdx.x;
  const int target = a.targets[row];
  const float inverse_cap = 1 / a.cap;
  // visit(col, the values as loaded, the same as capped floats with the padding at -infinity)
  const auto for_own_packs = [&](int end, const auto& load, const auto& visit) {
    for (int first = threadIdx.x * N; first < end; first += kInFlight * apart) {
      Packed<T, N> packs[kInFlight];
#pragma unroll
      for (int j = 0; j < kInFlight; ++j)
        packs[j] = load(first + j * apart < end ? first + j * apart : first);
#pragma unroll
      for (int j = 0; j < kInFlight; ++j) {
        const int col = first + j * apart;
        if (col >= end) break;
        Floats<N> x = unpack(packs[j]);
        if (a.cap > 0) {
          for (int i = 0; i < N; ++i) x[i] = capped_for<T>(a.cap, inverse_cap, x[i]);
        }
        if (col + N > a.vocab) {
          for (int i = 0; i < N; ++i) x[i] = col + i < a.vocab ? x[i] : -INFINITY;
        }
        visit(col, packs[j], x);
      }
    }
  };

  ops::LossTerms terms{0, target >= 0 ? static_cast<float>(a.logits(row, target)) : 0};
  if (a.cap > 0 && target >= 0)
    terms.target_logit = capped_for<T>(a.cap, inverse_cap, terms.target_logit);
  if (a.shards != nullptr) {
    terms = ops::join_shards(a.shards, a.shard_rows, gridDim.x, row);
  } else {
    float peak = -FLT_MAX, total = 0;
    for_own_packs(
        a.cols, [&](int col) { return a.logits.load_packed(row, col); },
        [&](int col, const Packed<T, N>& packed, const Floats<N>& x) {
          if (col < a.kept) kept[col / N] = reinterpret_cast<const Raw&>(packed);
          const float before = peak;
          for (int i = 0; i < N; ++i) peak = fmaxf(peak, x[i]);
          total *= exp_for<T>(before - peak);
          for (int i = 0; i < N; ++i) total += exp_for<T>(x[i] - peak);
        });
    const float highest = across_row<Larger>(peak);
    terms.logsumexp = highest + logf(across_row(total * expf(peak - highest)));
  }
  if (threadIdx.x == 0 && a.losses != nullptr) a.losses[row] = terms.logsumexp - terms.target_logit;
  if (threadIdx.x == 0 && a.stats != nullptr)
    a.stats[2 * row] = terms.logsumexp, a.stats[2 * row + 1] = terms.target_logit;
  if (a.weights == nullptr) return;

  const float weight = a.weights[row];
  for_own_packs(
      a.cols,
      [&](int col) {
        if (col >= a.kept) return a.logits.load_packed(row, col);
        const Raw raw = kept[col / N];
        return reinterpret_cast<const Packed<T, N>&>(raw);
      },
      [&](int col, const Packed<T, N>&, const Floats<N>& x) {
        Floats<N> grad;
        for (int i = 0; i < N; ++i) grad[i] = exp_for<T>(x[i] - terms.logsumexp) * weight;
        if (target >= col && target < col + N) {
          for (int i = 0; i < N; ++i) grad[i] -= col + i == target ? weight : 0;
        }
        if (a.cap > 0) {  // The maximum keeps the padding's slope finite.
          for (int i = 0; i < N; ++i) grad[i] *= fmaxf(0, cap_slope(inverse_cap, x[i]));
        }
        a.logits.store(row, col, grad);
      });
}

void launch_loss(Device& device, const ops::CrossEntropy& op, const Tensor& stats) {
  with_packs({op.logits}, [&]<class T, int N>() {
    const int64_t room = (device.generation().shared_memory - 1024) / 16 * 16 / sizeof(T);
    const int kept = op.weights && !op.shards ? std::min(op.logits.cols, room) : 0;
    // Where two rows fit on a multiprocessor, one is read while the other is written.
    const int threads = 2 * (kept + 1024) <= room ? kThreads / 2 : kThreads;
    allow_shared(device, loss_kernel<T, N>, room * sizeof(T));
    loss_kernel<T, N><<<op.logits.rows, threads, kept * sizeof(T), device.stream()>>>(
        {op.logits, static_cast<int>(op.vocab), static_cast<int>(op.logits.cols),
         op.targets.data<int32_t>(), op.weights.data<float>(), op.shards.data<float>(),
         op.shards.rows, op.losses.data<float>(), stats.data<float>(), kept, op.cap});
  });
}

}  // namespace

void execute(Device& device, const ops::ShardLoss& op) {
  launch_loss(device,
              {.vocab = op.vocab, .logits = op.logits, .targets = op.targets, .cap = op.cap},
              op.stats);
}

void execute(Device& device, const ops::CrossEntropy& op) { launch_loss(device, op, {}); }

bool execute(Device& device, const ops::LogitLoss& op) { return hopper::logit_loss(device, op); }

}  // namespace weft::cuda
