// Group relative policy optimization, as TRL defines it. train/policy_step.h makes its
// micro-batches, in which each side is a completion.

#include <algorithm>

#include "train/logprob_loss.h"
#include "train/reference_weights.h"

namespace weft {
namespace {

// A token's loss, and its derivatives by the log of its ratio and by its own log-probability.
struct PolicyTerm {
  double loss = 0, by_log_ratio = 0, by_logprob = 0;
};

PolicyTerm policy_term(const PolicySettings& s, double advantage, double ratio, double logprob) {
  if (s.type == PolicySettings::Type::kCispo) {
    const double weight = std::min(ratio, s.upper_limit()) * advantage;
    return {.loss = -weight * logprob, .by_logprob = -weight};
  }
  if (s.type == PolicySettings::Type::kSapo) {
    const double sharpness = advantage > 0 ? 1 : 1.05, gate = sigmoid(sharpness * (ratio - 1));
    return {-advantage * gate * 4 / sharpness, -advantage * 4 * gate * (1 - gate) * ratio};
  }
  const double clipped = std::clamp(ratio, 1 - s.epsilon, s.upper_limit());
  if (clipped * advantage < ratio * advantage) return {-clipped * advantage};
  return {-ratio * advantage, -ratio * advantage};
}

class PolicyLoss : public LogprobLoss {
 public:
  explicit PolicyLoss(const LossSetup& setup) : LogprobLoss(setup) {
    if (settings().policy.kl_beta > 0) reference_.emplace(setup.model);
  }

  int64_t count(const Batch& batch) const override { return batch.supervised(); }
  ReferenceWeights* reference_weights() override { return reference_ ? &*reference_ : nullptr; }

 private:
  // At the first update from a batch, each ratio is 1.
  bool is_linear(const MicroBatch& micro) const override {
    return micro.completions.old.empty() && !reference_;
  }

  Totals compute(const MicroBatch& micro, std::span<const float> logprobs,
                 std::span<double> slopes) const override {
    const PolicySettings& s = settings().policy;
    const auto& [advantages, weights, old_logprobs, reference] = micro.completions;
    const std::span<const float> old = old_logprobs.empty() ? logprobs : old_logprobs;
    const std::vector<Side> sides = sides_of(micro.batch);
    double loss = 0;
    for (size_t i = 0; i < advantages.size(); ++i) {
      const Side& side = sides[i];
      const double mean_log_ratio = side.mean(logprobs) - side.mean(old);
      double shared = 0;  // The derivative by that mean.
      for (size_t t = side.first; t < side.first + side.count; ++t) {
        const double log_ratio = static_cast<double>(logprobs[t]) - old[t];
        PolicyTerm term = policy_term(
            s, advantages[i], std::exp(s.sequence_ratio ? mean_log_ratio : log_ratio), logprobs[t]);
        if (!reference.empty()) {
          // The estimate of the KL divergence is for samples of the policy as it is now.
          const double gap = static_cast<double>(reference[t]) - logprobs[t];
          term.loss += s.kl_beta * kl_estimate(gap) * std::exp(log_ratio);
          term.by_logprob -= s.kl_beta * gap * std::exp(log_ratio);
        }
        loss += weights[i] * term.loss;
        slopes[t] = weights[i] * term.by_logprob;
        (s.sequence_ratio ? shared : slopes[t]) += weights[i] * term.by_log_ratio;
      }
      for (double& slope : side.of(slopes)) slope += shared / static_cast<double>(side.count);
    }
    return {.loss = loss};
  }

  std::optional<ReferenceWeights> reference_;
};

}  // namespace

Objective grpo_objective() {
  return {.name = "grpo",
          .data = DataKind::kPrompts,
          .default_rates = {.from_scratch = 6e-4, .fine_tuning = 3e-6, .lora = 1e-4},
          .has_temperature = true,
          .make_loss = new_loss<PolicyLoss>};
}

}  // namespace weft
