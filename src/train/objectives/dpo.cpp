// Direct preference optimization. A pair's loss is -log sigmoid(margin), where the margin is beta *
// (the chosen reply's gain in log-probability over the reference - the rejected one's).

#include "train/logprob_loss.h"

namespace weft {
namespace {

class DpoLoss : public LogprobLoss {
 public:
  using LogprobLoss::LogprobLoss;

  int64_t count(const Batch& batch) const override { return batch.sides() / 2; }

 private:
  Totals compute(const MicroBatch& micro, std::span<const float> logprobs,
                 std::span<double> slopes) const override {
    const std::vector<Side> sides = sides_of(micro.batch);
    const auto gain = [&](size_t s) { return sides[s].sum(logprobs) - micro.reference[s]; };
    const double beta = settings().beta;
    double loss = 0, margins = 0, correct = 0;
    for (size_t s = 0; s < micro.reference.size(); s += 2) {
      const double margin = beta * (gain(s) - gain(s + 1));
      loss -= log_sigmoid(margin);
      margins += margin;
      correct += margin > 0 ? 1 : 0;
      std::ranges::fill(sides[s].of(slopes), -beta * sigmoid(-margin));
      std::ranges::fill(sides[s + 1].of(slopes), beta * sigmoid(-margin));
    }
    return {.loss = loss, .metrics = {{"margin", margins}, {"accuracy", correct}}};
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
