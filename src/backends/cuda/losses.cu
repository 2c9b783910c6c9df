// A block takes a row of logits.

#include <cfloat>

#include "backends/cuda/kernel.cuh"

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
};

template <class T>
__device__ float exp_for(float x) {
  return std::is_same_v<T, float> ? expf(x) : fast_exp(x);
}

template <class T, int N>
__global__ void __launch_bounds__(kThreads) loss_kernel(Loss<T, N> a) {
  extern __shared__ uint4 shared[];
  using Raw = typename Matrix<T, N>::Raw;
  Raw* kept = reinterpret_cast<Raw*>(shared);
  const int apart = blockDim.x * N;
  const int64_t row = blockIdx.x;
  const int target = a.targets[row];
  // visit(col, the values as loaded, the same as floats with the padding at -infinity)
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
        if (col + N > a.vocab) {
          for (int i = 0; i < N; ++i) x[i] = col + i < a.vocab ? x[i] : -INFINITY;
        }
        visit(col, packs[j], x);
      }
    }
  };

  ops::LossTerms terms{0, target >= 0 ? static_cast<float>(a.logits(row, target)) : 0};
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
      [&](int col, const Packed<T, N>&, Floats<N> x) {
        for (int i = 0; i < N; ++i) x[i] = exp_for<T>(x[i] - terms.logsumexp) * weight;
        if (target >= col && target < col + N) {
          for (int i = 0; i < N; ++i) x[i] -= col + i == target ? weight : 0;
        }
        a.logits.store(row, col, x);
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
         op.shards.rows, op.losses.data<float>(), stats.data<float>(), kept});
  });
}

// Maps floats to integers of the same order.
__device__ uint32_t rank_of(float x) {
  const uint32_t bits = __float_as_uint(x + 0.0F);
  return bits >> 31 != 0 ? ~bits : bits | 0x80000000U;
}

// The highest rank such that the logits at or above it weigh at least `wanted`, found bit by bit.
template <class Weigh>
__device__ uint32_t lowest_rank(const float* logits, int vocab, float wanted, const Weigh& weigh) {
  uint32_t rank = 0;
  for (uint32_t bit = 1U << 31; bit != 0; bit >>= 1) {
    float weight = 0;
#pragma unroll 8
    for (int id = threadIdx.x; id < vocab; id += kThreads)
      weight += rank_of(logits[id]) >= (rank | bit) ? weigh(logits[id]) : 0;
    if (across_row(weight) >= wanted) rank |= bit;
  }
  return rank;
}

__global__ void __launch_bounds__(kThreads)
    sample_kernel(ops::Sampling s, int vocab, Matrix<float> all, const int32_t* slots,
                  const int32_t* positions, int32_t* tokens, Matrix<int32_t> seen) {
  float* logits = &all(blockIdx.x, 0);
  // A thread reads the same ids in every loop, so this needs no barrier.
  for (int id = threadIdx.x; seen && id < vocab; id += kThreads) {
    if (seen(blockIdx.x, id) != 0) logits[id] = s.penalized(logits[id]);
  }
  uint32_t lowest = 0;
  if (s.temperature > 0 && s.top_k > 0 && s.top_k < vocab)
    lowest = lowest_rank(logits, vocab, s.top_k, [](float) { return 1.0F; });
  if (s.temperature > 0 && s.top_p < 1) {
    float peak = -INFINITY, total = 0;
    for (int id = threadIdx.x; id < vocab; id += kThreads) peak = fmaxf(peak, logits[id]);
    peak = across_row<Larger>(peak);
    const auto weigh = [=](float x) {
      return rank_of(x) >= lowest ? expf((x - peak) / s.temperature) : 0;
    };
    for (int id = threadIdx.x; id < vocab; id += kThreads) total += weigh(logits[id]);
    lowest =
        max(lowest, lowest_rank(logits, vocab, fmaxf(s.top_p * across_row(total), FLT_MIN), weigh));
  }
  const RandomKey key = s.key.with(slots[blockIdx.x]).with(positions[blockIdx.x]);
  float best = -INFINITY;
  int choice = 0;
#pragma unroll 16
  for (int id = threadIdx.x; id < vocab; id += kThreads) {
    const float score = logits[id];
    if (s.temperature == 0 && score > best) best = score, choice = id;
  }
  for (int id = threadIdx.x; s.temperature > 0 && id < vocab; id += kThreads) {
    if (rank_of(logits[id]) < lowest) continue;
    const float score = logits[id] / s.temperature + ops::gumbel_noise(key, id);
    if (score > best) best = score, choice = id;
  }
  // Ids are below 2^24, and so exact as floats.
  const float first = -across_row<Larger>(best == across_row<Larger>(best) ? -choice : -INFINITY);
  if (threadIdx.x != 0) return;
  tokens[blockIdx.x] = static_cast<int32_t>(first);
  if (seen) seen(blockIdx.x, tokens[blockIdx.x]) = 1;
}

}  // namespace

void execute(Device& device, const ops::ShardLoss& op) {
  launch_loss(device, {op.vocab, op.logits, op.targets}, op.stats);
}

void execute(Device& device, const ops::CrossEntropy& op) { launch_loss(device, op, {}); }

void execute(Device& device, const ops::Preference& op) {
  for_each_pack<1>(device, 1, op.totals.cols / 2,
                   [beta = op.beta, scale = op.scale, losses = op.losses.data<float>(),
                    starts = op.starts.data<int32_t>(), reference = op.reference.data<float>(),
                    totals = op.totals.data<float>(),
                    weights = op.weights.data<float>()] __device__(int64_t, int64_t pair) {
                     ops::score_pair(pair, beta, scale, losses, starts, reference, totals, weights);
                   });
}

void execute(Device& device, const ops::Sample& op) {
  sample_kernel<<<op.logits.rows, kThreads, 0, device.stream()>>>(
      op.sampling, op.vocab, op.logits, op.slots.data<int32_t>(), op.positions.data<int32_t>(),
      op.tokens.data<int32_t>(), op.seen);
}

}  // namespace weft::cuda
