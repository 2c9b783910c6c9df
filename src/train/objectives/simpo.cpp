// Simple preference optimization, which needs no reference model. A pair's loss is -log
// sigmoid(margin - gamma), where the margin is beta * (the chosen reply's mean log-probability -
// the rejected one's).

#include "train/pair_loss.h"

namespace weft {
namespace {

class SimpoLoss : public PairLoss {
 public:
  using PairLoss::PairLoss;

 private:
  Reward reward_of(const MicroBatch& /*micro*/, size_t /*index*/, const Side& side,
                   std::span<const float> logprobs) const override {
    const double beta = settings().beta;
    return {beta * side.mean(logprobs), beta / static_cast<double>(side.count)};
  }
  double target_margin() const override { return settings().simpo_gamma; }
};

}  // namespace

Objective simpo_objective() {
  return {.name = "simpo",
          .data = DataKind::kPairs,
          .default_rates = {.from_scratch = 6e-4, .fine_tuning = 1e-6, .lora = 2e-5},
          .make_loss = new_loss<SimpoLoss>};
}

}  // namespace weft
