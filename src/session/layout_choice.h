#pragma once

#include "session/model_setup.h"
#include "cluster/planner.h"

namespace weft::cli {

// How a training job comes by its layout: from --layout, or from the planner.
struct Arrangement {
  std::string machine;
  std::optional<int64_t> global_batch;

  void declare(Options& options);
  void check(const StepOptions& step) const;
  bool simulates(const StepOptions& step) const { return step.plans_itself() || !machine.empty(); }

  // Makes the job's groups, unless they are to be planned.
  void begin(Job& job, const StepOptions& step, const ModelConfig& config) const;
  // Under --layout auto, makes the job's groups and sets the batch, accum and recompute of
  // `settings`. Where the job was simulated, the first rank gets its predicted seconds a step.
  std::optional<double> apply(Job& job, const StepOptions& step, TrainerSettings& settings) const;
  // What --layout auto chooses on that machine.
  Plan best_plan(const TrainerSettings& settings, int ranks, const Machine& whole) const;
};

}  // namespace weft::cli
