#include "train/logprob_loss.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace weft {

double Side::sum(std::span<const float> values) const {
  return std::accumulate(of(values).begin(), of(values).end(), 0.0);
}

double Side::mean(std::span<const float> values) const {
  return sum(values) / static_cast<double>(count);
}

std::vector<Side> sides_of(const Batch& batch) {
  std::vector<Side> sides;
  size_t first = 0;
  for (int64_t s = 0; s < batch.sides(); ++s) {
    const size_t count = std::count_if(batch.targets.begin() + batch.side_starts[s],
                                       batch.targets.begin() + batch.side_starts[s + 1],
                                       [](int32_t target) { return target != kNoTarget; });
    sides.push_back({first, count});
    first += count;
  }
  return sides;
}

double log_sigmoid(double x) { return std::min(x, 0.0) - std::log1p(std::exp(-std::abs(x))); }
double sigmoid(double x) { return std::exp(log_sigmoid(x)); }

void LogprobLoss::score(const HeadInput& head) {
  const Rows& rows = head.rows;
  std::vector<float>& logprobs = logprobs_[head.index];
  logprobs.assign(rows.count, 0);
  const auto read = [&](const Tensor& losses) {
    if (rows.count > 0) rows.backend->download(losses, Tensor::borrow(logprobs));
    for (float& value : logprobs) value = -value;
  };
  std::vector<double> slopes(rows.count);
  const auto totals = [&] {
    std::ranges::fill(slopes, 0);
    return rows.backend->holds_data() ? compute(head.micro, logprobs, slopes) : Totals();
  };

  const bool runs_once = head.learning && is_linear(head.micro);
  if (!runs_once) read(head.token_losses({}, {}));
  const Totals before = totals();
  if (head.learning) {
    // A token's cross-entropy is the negative of its log-probability.
    std::vector<float> host(rows.count);
    for (size_t t = 0; t < host.size(); ++t) host[t] = static_cast<float>(-slopes[t] / head.items);
    const Tensor weights = rows.list(DType::kF32);
    if (rows.count > 0) rows.backend->upload(Tensor::borrow(host), weights);
    const Tensor losses = head.token_losses(weights, {});
    if (runs_once) read(losses);
  }
  totals_ += runs_once ? totals() : before;
}

// A rank without the head has scored nothing, and gets the metrics' names from an empty batch.
Totals LogprobLoss::collect() {
  Totals totals = compute({}, {}, {});
  return totals += std::exchange(totals_, {});
}

}  // namespace weft
