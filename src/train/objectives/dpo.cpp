// Direct preference optimization. A reply's reward is beta * its gain in log-probability over the
// reference model.

#include "train/pair_loss.h"

namespace weft {
namespace {

class DpoLoss : public PairLoss {
 public:
  using PairLoss::PairLoss;

 private:
  Reward reward_of(const MicroBatch& micro, size_t index, const Side& side,
                   std::span<const float> logprobs) const override {
    const double beta = settings().beta;
    if (micro.reference.empty()) return {};  // The reference itself is being scored.
    return {beta * (side.sum(logprobs) - micro.reference[index]), beta};
  }
};

}  // namespace

Objective dpo_objective() {
  return {.name = "dpo",
          .data = DataKind::kPairs,
          .default_rates = {.from_scratch = 6e-4, .fine_tuning = 1e-6, .lora = 2e-5},
          .needs_reference = true,
          .make_loss = new_loss<DpoLoss>};
}

}  // namespace weft
