#pragma once

// The planner's view of a step that learns from the model's own completions.

#include "cluster/planner.h"
#include "session/rollout_plan.h"

namespace weft {

struct RolloutPrediction {
  Plan plan;  // Of the whole step.
  double rollout_s = 0;
};

// For prompts of `prompt_tokens`, if every completion runs to --max-tokens and is trained on. It
// chooses the micro-batch as a run would. The rewards' own time isn't known.
RolloutPrediction predict_rollout_step(const JobConfig& config, Setup setup, int64_t prompt_tokens,
                                       const Machine& machine);

}  // namespace weft
