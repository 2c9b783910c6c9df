#pragma once

#include "train/objective.h"

namespace weft {

// One side's supervised tokens: a reply, or a completion.
struct Side {
  size_t first, count;  // Among those of the micro-batch.

  template <class Values>
  auto of(Values& values) const {
    return std::span(values).subspan(first, count);
  }
  double sum(std::span<const float> values) const;
  double mean(std::span<const float> values) const;
};

std::vector<Side> sides_of(const Batch& batch);

double log_sigmoid(double x);
double sigmoid(double x);
// Schulman's estimate of KL(policy || reference) from one of the policy's samples, where `gap` is
// the reference's log-probability less the policy's.
inline double kl_estimate(double gap) { return std::expm1(gap) - gap; }

// A loss that is a function of the supervised tokens' log-probabilities. There is one number for
// each token, so the function runs on the host, in double.
class LogprobLoss : public Loss {
 public:
  explicit LogprobLoss(const LossSetup& setup)
      : settings_(setup.settings), logprobs_(setup.micro_batches) {}

  void score(const HeadInput& head) final;
  Totals collect() final;
  std::span<const float> logprobs(int64_t micro_batch) const final {
    return logprobs_[micro_batch];
  }

 protected:
  // Returns the sums of the loss and the metrics over the micro-batch's items, and sets each of
  // `slopes`, which are zero at first, to that loss's derivative by a log-probability.
  virtual Totals compute(const MicroBatch& micro, std::span<const float> logprobs,
                         std::span<double> slopes) const = 0;
  // If the slopes are the same for all log-probabilities, the head runs once instead of twice.
  virtual bool is_linear(const MicroBatch& /*micro*/) const { return false; }

  const LossSettings& settings() const { return settings_; }

 private:
  const LossSettings& settings_;
  std::vector<std::vector<float>> logprobs_;
  Totals totals_;
};

}  // namespace weft
