// Sampling and log-probabilities, in about one read of the logits.
//
// A row is cut into groups of neighbouring tokens. A first launch spreads over the GPU, with a warp
// for each group, and keeps a short summary of each. A second has a block for each row, and a
// thread for each summary. It reads again only the groups whose summaries say that they matter.

#include <cfloat>

#include "backends/cuda/dependent_launch.cuh"
#include "backends/cuda/lanes.cuh"

namespace weft::cuda {
namespace {

using kernels::index_in;
using kernels::rank_of;
using kernels::rank_with_index;
using kernels::value_at;

// So many groups of this size hold the largest published vocabulary. The portable kernels take any.
constexpr int kMostGroups = 1024, kLaneTokens = 9, kGroupTokens = 32 * kLaneTokens;
constexpr int kGroupsInBlock = 4;  // Of the first launch.

struct alignas(16) Summary {
  float peak = -INFINITY;  // The largest logit.
  float mass = 0;          // Of all the tokens, where one at the peak weighs 1.
  uint64_t best = 0;       // The rank_with_index() of the highest score.
};

struct SummedLogits {
  Matrix<float> values;
  int vocab, groups;
  Summary* summaries;  // [rows, groups]

  __device__ Summary& summary(int row, int group) const { return summaries[row * groups + group]; }
};

// A token's weight beside one whose logit is `peak`.
struct Weigh {
  float peak, coldness;

  __device__ Weigh(float largest, float temperature)
      : peak(fmaxf(largest, -FLT_MAX)), coldness(fminf(1 / temperature, FLT_MAX)) {}
  __device__ float operator()(float logit) const { return fast_exp((logit - peak) * coldness); }
};

__device__ float score_of(const ops::Draw& draw, int id, float logit) {
  return logit / draw.temperature + ops::gumbel_noise(draw.key, id);
}

// One group's logits in a warp's registers. NaN, and what follows the vocabulary, is -infinity.
class Group {
 public:
  __device__ Group(const SummedLogits& logits, int row, int group)
      : first_(group * kGroupTokens + threadIdx.x % 32) {
    const float* from = &logits.values(row, first_);
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i)
      values_[i] = first_ + 32 * i < logits.vocab ? from[32 * i] : -INFINITY;
  }

  // visit(id, logit) for this lane's tokens.
  template <class Visit>
  __device__ void each(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kLaneTokens; ++i) visit(first_ + 32 * i, fmaxf(values_[i], -INFINITY));
  }

  __device__ float peak() const {
    float own = -INFINITY;
    each([&](int, float logit) { own = fmaxf(own, logit); });
    return value_at(__reduce_max_sync(kAllLanes, rank_of(own)));
  }
  __device__ float mass(const Weigh& weigh) const {
    float own = 0;
    each([&](int, float logit) { own += weigh(logit); });
    return across_warp(own);
  }
  // The highest rank_with_index() of score(id, logit).
  template <class Score>
  __device__ uint64_t best(const Score& score) const {
    float highest = -INFINITY;
    int index = first_;
    each([&](int id, float logit) {
      const float own = score(id, logit);
      if (own > highest) highest = own, index = id;
    });
    return Lanes<32>().maximum(rank_with_index(highest, index));
  }
  // The highest rank_with_index() of a logit that is below `limit`.
  __device__ uint64_t best_below(uint64_t limit) const {
    uint64_t own = 0;
    each([&](int id, float logit) {
      if (const uint64_t rank = rank_with_index(logit, id); rank < limit) own = max(own, rank);
    });
    return Lanes<32>().maximum(own);
  }

 private:
  int first_;
  float values_[kLaneTokens];
};

// A block's view of its row. All its threads make the same calls, and each gets the result.
class Row {
 public:
  __device__ explicit Row(const SummedLogits& logits) : logits_(logits) {
    if (has_group()) own = logits.summary(blockIdx.x, threadIdx.x);
  }

  __device__ float operator[](int id) const { return logits_.values(blockIdx.x, id); }
  __device__ Group group(int index) const { return {logits_, static_cast<int>(blockIdx.x), index}; }
  __device__ bool has_group() const { return threadIdx.x < logits_.groups; }

  // visit(id, logit) for each logit of at least `least`, which is finite, in the groups whose
  // threads say that they are `wanted`.
  template <class Visit>
  __device__ void each_from(float least, const Visit& visit, bool wanted = true) const {
    // Likely tokens have neighbouring ids, so the warps take turns at the groups.
    __shared__ bool marks[kMostGroups];
    __syncthreads();
    marks[threadIdx.x] = wanted && own.peak >= least;
    __syncthreads();
    const int warp = threadIdx.x / 32;
    for (unsigned left = __ballot_sync(kAllLanes, marks[threadIdx.x % 32 * 32 + warp]); left != 0;
         left &= left - 1) {
      group((__ffs(left) - 1) * 32 + warp).each([&](int id, float logit) {
        if (logit >= least) visit(id, logit);
      });
    }
  }

  __device__ float mass(const Weigh& weigh) const { return team.total(own.mass * weigh(own.peak)); }
  __device__ float mass_from(float least, const Weigh& weigh) const {
    float sum = 0;
    each_from(least, [&](int, float logit) { sum += weigh(logit); });
    return team.total(sum);
  }

  // The k-th largest logit, or the lowest finite number if there are fewer finite ones. It is no
  // lower than the k-th largest of the groups' peaks, which leaves about k groups to look at.
  __device__ float kth_largest(int k) const {
    const float least = select(k, kDigits / 2, [&](const auto& count) { count(own.peak); });
    return select(k, kDigits, [&](const auto& count) {
      each_from(least, [&](int, float logit) { count(logit); });
    });
  }

  Lanes<kMostGroups> team;
  Summary own;  // Of this thread's group.

 private:
  static constexpr int kDigit = 10, kDigits = 4;  // Bits, and enough of those digits for a rank.

  // The k-th largest of the values that each(count) passes to count(), rounded down to the first
  // `digits` of its rank. This is a radix select, with a thread for each value of a digit.
  template <class Each>
  __device__ float select(int k, int digits, const Each& each) const {
    constexpr int kPadding = kDigits * kDigit - 32;
    __shared__ int counts[1 << kDigit];
    __shared__ int2 chosen;
    const int digit = (1 << kDigit) - 1 - threadIdx.x;
    uint64_t found = 0;
#pragma unroll 1
    for (int i = 1; i <= digits; ++i) {
      counts[digit] = 0;
      __syncthreads();
      each([&](float value) {
        const uint64_t head = uint64_t{rank_of(value)} << kPadding >> (kDigits - i) * kDigit;
        if (head >> kDigit == found) atomicAdd(&counts[head % (1 << kDigit)], 1);
      });
      __syncthreads();
      const int above = team.total_before(counts[digit]);
      if (above < k && (above + counts[digit] >= k || digit == 0)) chosen = {digit, k - above};
      __syncthreads();
      found = found << kDigit | chosen.x;
      k = chosen.y;
    }
    return fmaxf(value_at(found << (kDigits - digits) * kDigit >> kPadding), -FLT_MAX);
  }

  const SummedLogits& logits_;
};

__device__ bool has_top_k(const ops::Draw& draw, int vocab) {
  return draw.top_k > 0 && draw.top_k < vocab;
}

// Top-k keeps so few tokens that their scores and masses are left to the second launch.
__device__ Summary summarize(const Group& group, const ops::Draw& draw, int vocab) {
  Summary summary{group.peak()};
  if (draw.temperature == 0) {
    summary.best = group.best([](int, float logit) { return logit; });
  } else if (!has_top_k(draw, vocab)) {
    summary.best = group.best([&](int id, float logit) { return score_of(draw, id, logit); });
    if (draw.top_p < 1) summary.mass = group.mass({summary.peak, draw.temperature});
  }
  return summary;
}

// The token with the highest score among those whose logits are at least `least`. If a group's best
// token is among them, only the groups with a better one need another look.
__device__ int best_from(const Row& row, float least, const ops::Draw& draw) {
  const bool is_known = row.own.best != 0;
  const uint64_t to_beat =
      row.team.maximum(is_known && row[index_in(row.own.best)] >= least ? row.own.best : 0);
  uint64_t best = to_beat;
  row.each_from(
      least,
      [&](int id, float logit) {
        best = max(best, rank_with_index(score_of(draw, id, logit), id));
      },
      !is_known || row.own.best > to_beat);
  return index_in(row.team.maximum(best));
}

__device__ int drawn_token(const Row& row, const ops::Draw& draw, int vocab) {
  if (draw.given >= 0) return draw.given;
  const float peak = row.team.maximum(row.own.peak);
  if (!isfinite(peak)) return -1;
  const bool top_k = draw.temperature > 0 && has_top_k(draw, vocab);
  if (!draw.cuts()) return index_in(row.team.maximum(row.own.best));

  const float of_top_k = top_k ? row.kth_largest(draw.top_k) : -FLT_MAX;
  float least = fmaxf(of_top_k, peak + draw.temperature * logf(draw.min_p));
  if (!(draw.top_p < 1)) return best_from(row, least, draw);

  // Top-p's cut is never found. A token with too much above it is rejected, and with it all that
  // are no likelier. The first try succeeds with probability top_p, and one at the peak always
  // does.
  const Weigh weigh(peak, draw.temperature);
  const float too_much =
      fmaxf(1, draw.top_p * (top_k ? row.mass_from(of_top_k, weigh) : row.mass(weigh)));
  while (true) {
    const int token = best_from(row, least, draw);
    least = nextafterf(row[token], INFINITY);
    if (row.mass_from(least, weigh) < too_much) return token;
  }
}

// One thread calls report(i, id, logit) for each of the likeliest tokens. Each is the best that is
// left of some group, whose warp then finds the next.
template <class Report>
__device__ void each_likeliest(const Row& row, int count, const Report& report) {
  uint64_t own = row.own.best;
  for (int i = 0; i < count; ++i) {
    const uint64_t best = row.team.maximum(own);
    const int group = index_in(best) / kGroupTokens;
    if (group / 32 != threadIdx.x / 32) continue;
    const uint64_t next = row.group(group).best_below(best);
    if (group != threadIdx.x) continue;
    own = next;
    report(i, index_in(best), value_at(best >> 32));
  }
}

template <class Summarize>
__global__ void __launch_bounds__(32 * kGroupsInBlock)
    summarize_kernel(const __grid_constant__ SummedLogits logits, Summarize summary_of) {
  take_turn();
  const int row = blockIdx.y, group = blockIdx.x * kGroupsInBlock + threadIdx.y;
  if (group >= logits.groups) return;
  const Summary summary = summary_of(Group(logits, row, group), row);
  if (threadIdx.x == 0) logits.summary(row, group) = summary;
}

template <class Finish>
__global__ void __launch_bounds__(kMostGroups, 1)
    finish_kernel(const __grid_constant__ SummedLogits logits, Finish finish) {
  take_turn();
  finish(Row(logits), blockIdx.x);
}

// summary_of(group, row's number) for each group, and then finish(row, its number) for each row.
template <class Summarize, class Finish>
bool summarize_and_finish(Device& device, const Tensor& values, int vocab,
                          const Summarize& summary_of, const Finish& finish) {
  constexpr int64_t kMostRows = 65535;  // Of a grid.
  const int groups = ceil_div(vocab, kGroupTokens);
  if (groups > kMostGroups || values.rows > kMostRows) return false;
  std::byte* summaries = device.workspace(values.rows * groups * sizeof(Summary));
  const SummedLogits logits{values, vocab, groups, reinterpret_cast<Summary*>(summaries)};
  launch_dependent(device, summarize_kernel<Summarize>,
                   {dim3(ceil_div(groups, kGroupsInBlock), values.rows), dim3(32, kGroupsInBlock)},
                   logits, summary_of);
  launch_dependent(device, finish_kernel<Finish>, {dim3(values.rows), kMostGroups}, logits, finish);
  return true;
}

}  // namespace

bool execute(Device& device, const ops::Sample& op) {
  const ops::Draw* draws = ops::records_in<ops::Draw>(op.draws);
  int32_t* tokens = op.tokens.data<int32_t>();
  const int vocab = op.vocab;
  return summarize_and_finish(
      device, op.logits, vocab,
      [=] __device__(const Group& group, int r) {
        return summarize(group, ops::Draw(draws[r]), vocab);
      },
      [=] __device__(const Row& row, int r) {
        const int token = drawn_token(row, ops::Draw(draws[r]), vocab);
        if (threadIdx.x == 0) tokens[r] = token;
      });
}

bool execute(Device& device, const ops::LogProbabilities& op) {
  const float* temperatures = op.temperatures.data<float>();
  const int32_t* tokens = op.tokens.data<int32_t>();
  const Matrix<float> values = op.values;
  const Matrix<int32_t> likeliest = op.likeliest;
  const int count = op.values.cols - 1;
  return summarize_and_finish(
      device, op.logits, op.vocab,
      [=] __device__(const Group& group, int r) {
        const float peak = group.peak();
        return Summary{peak, group.mass({peak, temperatures[r]}),
                       count > 0 ? group.best([](int, float logit) { return logit; }) : 0};
      },
      [=] __device__(const Row& row, int r) {
        const float temperature = temperatures[r];
        if (temperature == 0 || tokens[r] < 0) {
          row.team.each(1 + count, [&](int i) { values(r, i) = 0; });
          row.team.each(count, [&](int i) { likeliest(r, i) = 0; });
          return;
        }
        const float peak = row.team.maximum(row.own.peak);
        const float log_total = logf(row.mass({peak, temperature}));
        const auto of_logit = [&](float logit) { return (logit - peak) / temperature - log_total; };
        if (threadIdx.x == 0) values(r, 0) = of_logit(row[tokens[r]]);
        each_likeliest(row, count, [&](int i, int id, float logit) {
          likeliest(r, i) = id;
          values(r, 1 + i) = of_logit(logit);
        });
      });
}

}  // namespace weft::cuda
