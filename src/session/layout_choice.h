#pragma once

// Gives a job its layout: the one in --layout, or the planner's best.

#include "cluster/planner.h"
#include "session/worker.h"

namespace weft {

void check_layout_choice(const LayoutChoice& choice);

// The layout that --layout spells out. Refuses one that doesn't suit the model or the ranks.
Layout given_layout(const JobConfig& config, const ModelConfig& model, int ranks);

// What --layout auto chooses on that machine.
Plan best_plan(const LayoutChoice& choice, const TrainerSettings& settings, int ranks,
               const Machine& whole);

// Runs the planner if --layout auto or --machine asks for it, and then gives rank 0 the predicted
// seconds of a step. Under --layout auto it makes the worker's groups, and sets the batch, accum
// and recompute of `settings`. Otherwise the groups must already exist. Every rank calls it.
std::optional<double> consult_planner(const LayoutChoice& choice, Worker& worker,
                                      TrainerSettings& settings);

}  // namespace weft
