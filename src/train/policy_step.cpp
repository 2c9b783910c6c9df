#include "train/policy_step.h"

#include <algorithm>

#include "train/logprob_loss.h"
#include "train/reference_weights.h"

namespace weft {
namespace {

// What a completion's summed token losses are divided by, in a step of `tokens` and `completions`.
double divisor_of(const PolicySettings& s, double own_tokens, double tokens, double completions) {
  using enum PolicySettings::Type;
  if (s.type == kGrpo || s.type == kSapo) return completions * own_tokens;
  if (s.type == kDrGrpo) return completions * static_cast<double>(s.max_tokens);
  return s.type == kLuspo ? completions : tokens;
}

struct PolicyBatches {
  std::vector<MicroBatch> micros;
  std::vector<std::vector<float>> sampled;  // For each, as Completion::logprobs.
};

// Completions that would add nothing to the gradient are left out, which often is most of them.
PolicyBatches pack_completions(std::span<const Completion> completions, const Trainer& trainer) {
  const TrainerSettings& settings = trainer.settings();
  const PolicySettings& policy = settings.loss.policy;
  Communicator& dp = *trainer.groups().dp;
  const auto is_masked = [&](const Completion& c) {
    return c.is_truncated && policy.masks_truncated;
  };
  const auto matters = [&](const Completion& c) {
    return !is_masked(c) && (c.advantage != 0 || policy.kl_beta > 0);
  };
  double sums[3] = {};
  auto& [count, tokens, kept_tokens] = sums;
  for (const Completion& c : completions) {
    ++count;
    tokens += is_masked(c) ? 0 : static_cast<double>(c.logprobs.size());
    kept_tokens += matters(c) ? static_cast<double>(c.logprobs.size()) : 0;
  }
  dp.sum_on_host(sums);

  PolicyBatches packed{std::vector<MicroBatch>(settings.accum),
                       std::vector<std::vector<float>>(settings.accum)};
  // The last micro-batch's backward pass hides the gradients' reduction, so it is filled first.
  int64_t m = settings.accum - 1;
  for (const Completion& c : completions) {
    // If none matters, the optimizer still takes its step, from one completion of no weight.
    const bool stands_in = kept_tokens == 0 && &c == completions.data();
    if (!matters(c) && !stands_in) continue;
    const std::span inputs = std::span(c.ids).first(c.ids.size() - 1);
    std::vector<int32_t> targets(inputs.size());
    for (size_t t = 0; t < targets.size(); ++t)
      targets[t] = c.is_sampled[t + 1] ? c.ids[t + 1] : kNoTarget;
    if (packed.micros[m].batch.size() + std::ssize(inputs) > settings.capacity()) --m;
    MicroBatch& micro = packed.micros.at(m);
    micro.batch.append_side(inputs, targets);
    micro.completions.advantages.push_back(c.advantage);
    // The trainer divides by the tokens that it is given.
    const auto own_tokens = static_cast<double>(c.logprobs.size());
    micro.completions.weights.push_back(
        stands_in ? 0 : kept_tokens / divisor_of(policy, own_tokens, tokens, count));
    packed.sampled[m].insert(packed.sampled[m].end(), c.logprobs.begin(), c.logprobs.end());
  }
  return packed;
}

void keep_logprobs(std::span<MicroBatch> micros, const Loss& loss,
                   std::vector<float> MicroBatch::Completions::* field) {
  for (size_t m = 0; m < micros.size(); ++m)
    (micros[m].completions.*field).assign(loss.logprobs(m).begin(), loss.logprobs(m).end());
}

// Compares the log-probabilities before the first update with the engine's and the reference's.
void compare_logprobs(const PolicyBatches& packed, Communicator& dp, PolicyStep& step) {
  std::vector<double> sums(2 + dp.size());
  double &tokens = sums[0], &kl = sums[1], &gap = sums[2 + dp.rank()];
  for (size_t m = 0; m < packed.micros.size(); ++m) {
    const MicroBatch::Completions& own = packed.micros[m].completions;
    for (size_t t = 0; t < own.old.size(); ++t)
      gap = std::max<double>(gap, std::abs(own.old[t] - packed.sampled[m][t]));
    for (size_t t = 0; t < own.reference.size(); ++t)
      kl += kl_estimate(static_cast<double>(own.reference[t]) - own.old[t]);
    tokens += static_cast<double>(own.reference.size());
  }
  dp.sum_on_host(sums);
  step.logprob_gap = *std::max_element(sums.begin() + 2, sums.end());
  if (tokens > 0) step.kl = kl / tokens;
}

}  // namespace

Spread::Spread(std::span<const double> values) {
  double squares = 0;
  for (const double value : values) {  // Welford's way gives exactly 0 for equal values.
    if (std::isnan(value)) continue;
    const double change = value - mean;
    mean += change / ++count;
    squares += change * (value - mean);
  }
  deviation = count > 1 ? std::sqrt(squares / (count - 1)) : 0;
}

std::vector<double> advantages_of(std::span<const double> rewards, int64_t generations,
                                  PolicySettings::Scale scale) {
  using enum PolicySettings::Scale;
  const Spread batch(rewards);
  std::vector<double> advantages;
  for (size_t first = 0; first < rewards.size(); first += generations) {
    const Spread group(rewards.subspan(first, generations));
    const double divisor = scale == kNone ? 1 : (scale == kGroup ? group : batch).deviation + 1e-4;
    for (const double reward : rewards.subspan(first, generations))
      advantages.push_back(std::isnan(reward) ? 0 : (reward - group.mean) / divisor);
  }
  return advantages;
}

PolicyStep learn_from(std::span<const Completion> completions, Trainer& trainer,
                      int64_t first_update, double lr) {
  PolicyBatches packed = pack_completions(completions, trainer);
  if (ReferenceWeights* reference = trainer.loss().reference_weights()) {
    reference->swap();
    trainer.evaluate(packed.micros);
    reference->swap();
    keep_logprobs(packed.micros, trainer.loss(), &MicroBatch::Completions::reference);
  }
  PolicyStep step;
  for (int64_t i = 0; i < trainer.settings().loss.policy.iterations; ++i) {
    step.result = trainer.step(packed.micros, first_update + step.updates, lr);
    if (!step.result.applied) break;
    ++step.updates;
    if (i > 0 || trainer.settings().loss.teacher) continue;
    keep_logprobs(packed.micros, trainer.loss(), &MicroBatch::Completions::old);
    compare_logprobs(packed, *trainer.groups().dp, step);
  }
  return step;
}

}  // namespace weft
