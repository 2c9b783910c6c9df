#pragma once

#include <algorithm>

#include "train/logprob_loss.h"

namespace weft {

// Each side of a pair has a reward, and the pair's margin is the chosen one's less the rejected
// one's. Its loss is -log sigmoid(margin - target_margin()).
class PairLoss : public LogprobLoss {
 public:
  using LogprobLoss::LogprobLoss;

  int64_t count(const Batch& batch) const override { return batch.sides() / 2; }

 protected:
  struct Reward {
    double value;
    double slope;  // Its derivative by the log-probability of any of the side's tokens.
  };

  virtual Reward reward_of(const MicroBatch& micro, size_t index, const Side& side,
                           std::span<const float> logprobs) const = 0;
  virtual double target_margin() const { return 0; }

  Totals compute(const MicroBatch& micro, std::span<const float> logprobs,
                 std::span<double> slopes) const override {
    return compare(micro, sides_of(micro.batch), logprobs, slopes);
  }

  Totals compare(const MicroBatch& micro, const std::vector<Side>& sides,
                 std::span<const float> logprobs, std::span<double> slopes) const {
    double loss = 0, margins = 0, correct = 0;
    for (size_t s = 0; s < sides.size(); s += 2) {
      const Reward chosen = reward_of(micro, s, sides[s], logprobs);
      const Reward rejected = reward_of(micro, s + 1, sides[s + 1], logprobs);
      const double margin = chosen.value - rejected.value;
      loss -= log_sigmoid(margin - target_margin());
      margins += margin;
      correct += margin > 0 ? 1 : 0;
      const double pull = sigmoid(target_margin() - margin);
      std::ranges::fill(sides[s].of(slopes), -pull * chosen.slope);
      std::ranges::fill(sides[s + 1].of(slopes), pull * rejected.slope);
    }
    return {.loss = loss, .metrics = {{"margin", margins}, {"accuracy", correct}}};
  }
};

}  // namespace weft
