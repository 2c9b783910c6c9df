#pragma once

#include "session/run_plan.h"
#include "train/checkpoints.h"

namespace weft {

// Refuses a run, now at `step`, that would fill the disk before its model is written.
void require_disk_space(const JobConfig& config, const RunPlan& plan, int64_t step,
                        const Checkpoints& checkpoints, const Weights& weights,
                        const ModelFiles& files);

}  // namespace weft
