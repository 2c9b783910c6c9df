#pragma once

// Learning from completions that the model itself has sampled.

#include "train/trainer.h"

namespace weft {

struct Completion {
  std::vector<int32_t> ids;      // The prompt, and all that follows it.
  std::vector<bool> is_sampled;  // [ids]. The last always is.
  std::vector<float> logprobs;   // Of the sampled ones, as the engine gave them.
  bool is_truncated = false;
  double advantage = 1;
};

// `rewards` are those of groups of `generations`, one after another. A completion without a reward
// has NaN, and gets the advantage 0.
std::vector<double> advantages_of(std::span<const double> rewards, int64_t generations,
                                  PolicySettings::Scale scale);

// Of the values that aren't NaN. The deviation divides by n - 1.
struct Spread {
  explicit Spread(std::span<const double> values);

  double count = 0, mean = 0, deviation = 0;
};

// All are over all ranks.
struct PolicyStep {
  StepResult result;  // Of the last update.
  int64_t updates = 0;
  std::optional<double> logprob_gap;  // The largest between the engine's and the trainer's.
  std::optional<double> kl;           // From the reference, for each token.
};

// Takes the job's updates from this rank's completions, of which there are at most batch × accum.
// Every rank calls it. `first_update` counts from 1.
PolicyStep learn_from(std::span<const Completion> completions, Trainer& trainer,
                      int64_t first_update, double lr);

}  // namespace weft
