// Odds ratio preference optimization, which needs no reference model: SFT's loss on the chosen
// side, plus beta times a loss of pairs. In that, a reply's reward is log(p / (1 - p)), where log p
// is its mean log-probability. As in TRL, the first part covers the chosen side's prompt too.

#include "train/pair_loss.h"
#include "train/trainer.h"

namespace weft {
namespace {

// Gives targets to all of the chosen sides' tokens, and returns how many such a side has on
// average.
double supervise_chosen_prompts(std::span<MicroBatch> micros, Trainer& trainer) {
  double sums[2] = {};
  auto& [tokens, pairs] = sums;
  for (MicroBatch& micro : micros) {
    Batch& batch = micro.batch;
    pairs += static_cast<double>(batch.sides()) / 2;
    for (int64_t s = 0, side = 0; s < batch.sequences(); ++s) {
      if (batch.starts[s] == batch.side_starts[side + 1]) ++side;
      for (int32_t t = batch.starts[s]; t + 1 < batch.starts[s + 1]; ++t) {
        const bool is_prompt = batch.targets[t] == kNoTarget;
        if (is_prompt && side % 2 == 1) continue;
        batch.targets[t] = batch.tokens[t + 1];
        micro.is_prompt.push_back(is_prompt);
        tokens += side % 2 == 0 ? 1 : 0;
      }
    }
  }
  trainer.groups().dp->sum_on_host(sums);
  return tokens / pairs;
}

class OrpoLoss : public PairLoss {
 public:
  using PairLoss::PairLoss;

 private:
  Reward reward_of(const MicroBatch& micro, size_t /*index*/, const Side& side,
                   std::span<const float> logprobs) const override {
    double sum = 0, count = 0;
    for (size_t t = side.first; t < side.first + side.count; ++t) {
      sum += micro.is_prompt[t] ? 0 : logprobs[t];
      count += micro.is_prompt[t] ? 0 : 1;
    }
    // In fp32, a reply that is all but certain has a log-probability of exactly 0.
    const double mean = std::min(sum / count, -1e-7), rest = -std::expm1(mean);
    return {mean - std::log(rest), 1 / rest / count};
  }

  Totals compute(const MicroBatch& micro, std::span<const float> logprobs,
                 std::span<double> slopes) const override {
    const std::vector<Side> sides = sides_of(micro.batch);
    Totals totals = compare(micro, sides, logprobs, slopes);
    totals.loss *= settings().beta;
    for (size_t t = 0; t < slopes.size(); ++t)
      slopes[t] *= micro.is_prompt[t] ? 0 : settings().beta;
    for (size_t s = 0; s < sides.size(); s += 2) {
      totals.loss -= sides[s].sum(logprobs) / micro.step_mean;
      for (double& slope : sides[s].of(slopes)) slope -= 1 / micro.step_mean;
    }
    return totals;
  }
};

}  // namespace

Objective orpo_objective() {
  return {.name = "orpo",
          .data = DataKind::kPairs,
          .default_rates = {.from_scratch = 6e-4, .fine_tuning = 1e-5, .lora = 1e-4},
          .make_loss = new_loss<OrpoLoss>,
          .look_ahead = supervise_chosen_prompts};
}

}  // namespace weft
