// Drawing tokens and scoring them, in a few vector passes over each row of logits.

#include <algorithm>
#include <cfloat>

#include "backends/cpu/overrides.h"

namespace weft::cpu {
namespace {

constexpr int64_t kLogitRun = 256;

// The sum of exp((x - peak) / temperature).
double mass_of(std::span<const float> logits, float peak, float temperature) {
  const Vectors& v = vectors();
  double mass = 0;
  float run[kLogitRun];
  for (int64_t start = 0; start < std::ssize(logits); start += kLogitRun) {
    const int64_t n = std::min(kLogitRun, std::ssize(logits) - start);
    v.affine(&logits[start], 1, -peak, run, n);
    v.affine(run, std::min(1 / temperature, FLT_MAX), 0, run, n);
    mass += v.exponentials(run, 0, run, n);
  }
  return mass;
}

// The logits between the two bounds, which are written to `room`.
std::span<float> logits_between(std::span<const float> logits, float low, float high, float* room) {
  return {room, static_cast<size_t>(
                    vectors().keep_between(logits.data(), low, high, room, std::ssize(logits)))};
}

// The highest of the finite `logits` such that those at or above it weigh `needed`, or else the
// lowest. It is a quickselect, so it goes over them about three times. They are overwritten.
template <class Weigh>
float weighted_select(std::span<float> logits, float* spare, double needed, const Weigh& weigh) {
  for (;;) {
    const float pivot = logits[logits.size() / 2];
    const std::span<float> above = logits_between(logits, pivot, HUGE_VALF, spare);
    const double weight = weigh(above);
    if (weight >= needed) {
      spare = logits.data();
      logits = above;
      continue;
    }
    const std::span<float> below = logits_between(logits, -HUGE_VALF, pivot, logits.data());
    const auto ties = static_cast<double>(logits.size() - above.size() - below.size());
    needed -= weight + ties * weigh({&pivot, 1});
    if (needed <= 0 || below.empty()) return pivot;
    logits = below;
  }
}

// The lowest logit that the cuts keep, in a row whose largest is `peak`.
float lowest_kept(std::span<const float> logits, float peak, const ops::Draw& draw) {
  const float floor = peak + draw.temperature * std::log(draw.min_p);
  const bool has_top_k = draw.top_k > 0 && draw.top_k < std::ssize(logits);
  if (!has_top_k && draw.top_p >= 1) return floor;
  const Tensor room = Tensor::on_host(DType::kF32, 2, std::ssize(logits));
  float lowest = -FLT_MAX;
  const auto kept = [&] {
    return logits_between(logits, std::nextafter(lowest, -HUGE_VALF), HUGE_VALF,
                          room.row<float>(0));
  };
  if (has_top_k) {
    const auto count = [](std::span<const float> some) { return static_cast<double>(some.size()); };
    lowest = weighted_select(kept(), room.row<float>(1), draw.top_k, count);
  }
  if (draw.top_p < 1) {
    const auto mass = [&](std::span<const float> some) {
      return mass_of(some, peak, draw.temperature);
    };
    const std::span<float> rest = kept();
    // The likeliest token, whose mass is 1, is always kept.
    const double needed = std::max(1.0, draw.top_p * mass(rest));
    lowest = weighted_select(rest, room.row<float>(1), needed, mass);
  }
  return std::max(lowest, floor);
}

int64_t drawn_token(std::span<const float> logits, const ops::Draw& draw) {
  if (draw.given >= 0) return draw.given;
  const Vectors& v = vectors();
  const float peak = v.largest(logits.data(), std::ssize(logits));
  if (!std::isfinite(peak)) return -1;
  int64_t token = std::ranges::find(logits, peak) - logits.begin();
  if (draw.temperature == 0) return token;
  const float lowest = lowest_kept(logits, peak, draw), temperature = draw.temperature;
  float best = -HUGE_VALF;
  float scores[kLogitRun];
  for (int64_t start = 0; start < std::ssize(logits); start += kLogitRun) {
    const int64_t n = std::min(kLogitRun, std::ssize(logits) - start);
    if (v.largest(&logits[start], n) < lowest) continue;
    v.gumbel_scores(&logits[start], lowest, temperature, draw.key, start, scores, n);
    if (const float most = v.largest(scores, n); most > best) {
      best = most;
      token = start + (std::find(scores, scores + n, most) - scores);
    }
  }
  return token;
}

// The `count` highest of kernels::rank_with_index(), in falling order.
std::vector<uint64_t> highest_ranks(std::span<const float> logits, int64_t count) {
  std::vector<uint64_t> ranks(count);
  for (int64_t start = 0; count > 0 && start < std::ssize(logits); start += kLogitRun) {
    const int64_t n = std::min(kLogitRun, std::ssize(logits) - start);
    const auto first = static_cast<int>(start);
    const float most = vectors().largest(&logits[start], n);
    if (kernels::rank_with_index(most, first) < ranks.back()) continue;
    for (int id = first; id < first + n; ++id)
      ranks.push_back(kernels::rank_with_index(logits[id], id));
    std::ranges::partial_sort(ranks, ranks.begin() + count, std::greater());
    ranks.resize(count);
  }
  return ranks;
}

std::span<const float> logits_in(const Tensor& logits, int64_t row, int64_t vocab) {
  return {logits.row<float>(row), static_cast<size_t>(vocab)};
}

}  // namespace

void execute(const ops::Sample& op) {
  const auto* draws = ops::records_in<ops::Draw>(op.draws);
  parallel_for(op.logits.rows, 1, [&](int64_t r, int64_t) {
    op.tokens.data<int32_t>()[r] =
        static_cast<int32_t>(drawn_token(logits_in(op.logits, r, op.vocab), draws[r]));
  });
}

void execute(const ops::LogProbabilities& op) {
  const int64_t count = op.values.cols - 1;
  parallel_for(op.logits.rows, 1, [&](int64_t r, int64_t) {
    const std::span<const float> logits = logits_in(op.logits, r, op.vocab);
    const float temperature = op.temperatures.data<float>()[r];
    const int32_t token = op.tokens.data<int32_t>()[r];
    auto* values = op.values.row<float>(r);
    auto* likeliest = op.likeliest.row<int32_t>(r);
    if (temperature == 0 || token < 0) {
      std::fill_n(values, 1 + count, 0.0F);
      std::fill_n(likeliest, count, 0);
      return;
    }
    const float peak = vectors().largest(logits.data(), op.vocab);
    const auto log_total = static_cast<float>(std::log(mass_of(logits, peak, temperature)));
    const auto score = [&](int id) { return (logits[id] - peak) / temperature - log_total; };
    values[0] = score(token);
    const std::vector<uint64_t> ranks = highest_ranks(logits, count);
    for (int64_t i = 0; i < count; ++i) {
      likeliest[i] = kernels::index_in(ranks[i]);
      values[1 + i] = score(likeliest[i]);
    }
  });
}

}  // namespace weft::cpu
