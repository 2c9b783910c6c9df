#pragma once

#include "data/sampler.h"
#include "session/rollouts.h"
#include "session/run_folder.h"
#include "session/run_plan.h"

namespace weft {

// The steps of a run that learns from its own completions. Every rank makes the same calls.
class OnPolicy {
 public:
  // A step's completions, once they are scored.
  struct Sampled {
    std::vector<Completion> own;  // This rank's.
    int64_t tokens = 0;           // Of all ranks, with the prompts.
    Json metrics = Json::object();
    std::vector<Json> shown;  // On rank 0, those of the first prompt.
  };

  OnPolicy(const JobConfig& config, const RunPlan& plan, const ModelFiles& files, Model& model);

  // For the step that begins at `position` among the prompts. It changes no state of the run, so
  // that can still be saved after a RewardError.
  Sampled sample(int64_t position);

 private:
  void add_rewards(std::span<const Rollout> rollouts, int64_t first, int64_t count,
                   Sampled& sampled);

  const RunPlan& plan_;
  Model& model_;
  Communicator& world_;
  RandomKey key_;
  Sampler order_;
  Scorer* scorer_;  // Null if the objective has no rewards.
  RolloutRunner runner_;
  int64_t steps_ = 0, flat_steps_ = 0;  // The second counts those in a row that taught nothing.
};

}  // namespace weft
