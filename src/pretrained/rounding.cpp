#include "pretrained/rounding.h"

#include <numeric>

#include "core/parallel.h"
#include "core/random.h"

namespace weft {
namespace {

// A value between its two neighbours among the numbers of a 16-bit type.
template <class Narrow>
struct Neighbours {
  explicit Neighbours(float value) : nearest(value), other(nearest) {
    const float error = std::abs(value) - std::abs(static_cast<float>(nearest));
    if (error == 0 || !std::isfinite(error)) return;
    other.bits += error > 0 ? 1 : -1;
    share = std::abs(error / (other - nearest));  // 0 if the other is infinite.
  }

  Narrow nearest, other;
  float share = 0;  // Of the way from the nearest to the other: up to a half.
};

template <class Narrow>
void round_to(std::span<const float> values, Narrow* out, RandomKey key) {
  constexpr int64_t kGrain = 1 << 16;
  const int64_t count = std::ssize(values);
  std::vector<double> shares(ceil_div(count, kGrain));
  parallel_for(count, kGrain, [&](int64_t begin, int64_t end) {
    double sum = 0;
    for (int64_t i = begin; i < end; ++i) {
      const Neighbours<Narrow> around(values[i]);
      out[i] = around.nearest;
      sum += around.share;
    }
    shares[begin / kGrain] = sum;
  });
  // Values that have nothing to do with the 16-bit ones have shares uniform in [0, 1/2]. Their mean
  // is then 1/4 with a standard error of 1 / sqrt(48 count), and five of those are allowed.
  const double mean = std::accumulate(shares.begin(), shares.end(), 0.0) / count;
  if (mean == 0 || mean > 0.25 - 5 / std::sqrt(48.0 * count)) return;
  parallel_for(count, kGrain, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i) {
      const Neighbours<Narrow> around(values[i]);
      if (key.uniform(i) < around.share) out[i] = around.other;
    }
  });
}

}  // namespace

RegionSource rounded_keeping_updates(const RegionSource& source, const std::vector<Weight>& weights,
                                     DType dtype, uint64_t seed) {
  RegionSource rounded = source;
  if (dtype == DType::kF32) return rounded;
  const auto exact = std::make_shared<const RegionSource>(source);
  for (const Weight& weight : weights) {
    if (weight.stays_fp32) continue;
    rounded.remove(weight.name);
    rounded.add(weight.whole(), [exact, weight, dtype, key = RandomKey{seed}.with(weight.name)] {
      const Tensor wide = exact->read(weight.whole(), DType::kF32);
      const std::span<const float> values(wide.data<float>(), wide.size());
      Tensor narrow = Tensor::on_host(dtype, wide.rows, wide.cols);
      dtype == DType::kBF16 ? round_to(values, narrow.data<BFloat16>(), key)
                            : round_to(values, narrow.data<Half>(), key);
      return narrow;
    });
  }
  return rounded;
}

}  // namespace weft
