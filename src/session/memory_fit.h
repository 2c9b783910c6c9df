#pragma once

// Makes a job fit its device, or says what would. docs/memory.md gives the rules.

#include "session/job_config.h"
#include "train/memory_plan.h"

namespace weft {

// Sets what the user left open of the micro-batch, recomputation, tiling and offloading to the
// fastest values that fit every rank, with the same rows in a step. No micro-batch has more than
// `most_rows`. Every rank calls it. If nothing fits, it leaves the values that take least memory
// without offloading, for require_memory() to refuse.
void fit_to_memory(TrainerSettings& settings, const StepOptions& given, const Groups& groups,
                   const DeviceInfo& device, std::optional<int64_t> most_rows = {});

// As plan_memory(), but refuses a job that doesn't fit, and names settings that would.
MemoryPlan require_memory(const TrainerSettings& settings, const MeshCoordinate& place,
                          const DeviceInfo& device);

}  // namespace weft
