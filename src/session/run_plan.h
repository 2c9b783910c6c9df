#pragma once

// From a run's options, its data and its last checkpoint to the rows and the step that it trains.

#include "session/job_config.h"
#include "train/run_state.h"

namespace weft {

// A checkpoint of version 1 has no choices: its run took the options given, or fixed defaults.
Choices choices_of_version_1(const RunOptions& options, const ModelConfig& config, int ranks);

// The local time, as DataOptions::clock has it. Every rank calls this, and gets the first one's.
std::string shared_clock(Communicator& world);

// Opens the data, and sets what follows from it in `model` and `options`: the chat template, the
// tokens whose rows are trained, the rows' length and the rows of a step on each of `ranks`
// data-parallel ranks. `kept` has what a resumed run chose. Gives what this one has chosen.
Choices plan_run(ModelFiles& model, RunOptions& options, const std::optional<Choices>& kept,
                 int ranks);

// "rows of 512 tokens, --batch 2, --accum 2", or "" if all was given.
std::string describe_choices(const RunOptions& options, const Choices& choices);

}  // namespace weft
