#pragma once

// The sizes of a step that learns from the model's own completions.

#include "infer/engine_plan.h"
#include "session/job_config.h"
#include "train/memory_plan.h"

namespace weft {

struct StepRollouts {
  explicit StepRollouts(const JobConfig& config);

  int64_t prompts, generations;

  int64_t count() const { return prompts * generations; }
  // Rank r takes those from first_of(r) to first_of(r + 1), so that few groups are divided.
  int64_t first_of(int rank, int ranks) const { return ceil_div(count() * rank, ranks); }
};

// Gives a step a row for each of a rank's completions.
void size_step(TrainerSettings& settings, const StepOptions& given, const StepRollouts& rollouts,
               int ranks);

// The engine takes turns with the trainer in the arena, so `memory` grows to the larger of the two.
EnginePlan plan_rollouts(const EngineOptions& given, const TrainerSettings& settings,
                         int64_t completions, const DeviceInfo& device, MemoryPlan& memory);

// Refuses a layout under which no rank has a whole model to generate with.
void require_whole_model(const Layout& layout);

}  // namespace weft
