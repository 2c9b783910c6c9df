#pragma once

// Finding the checkpoint that a run goes on from, and checking that it is the same run.

#include "session/run_plan.h"
#include "train/checkpoints.h"

namespace weft {

// The state of the newest complete checkpoint under --resume, or else that of a new run.
RunState starting_state(const JobConfig& config, Checkpoints& checkpoints);

// Refuses a model or data that differs among the ranks, or from the checkpoint's. Then records
// their identity in `state`. `stored` has the weights that the run starts from.
void check_identity(RunState& state, const JobConfig& config, const RunPlan& plan,
                    const ModelFiles& model, const RegionSource& stored, Communicator& world);

}  // namespace weft
