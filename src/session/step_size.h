#pragma once

// How many rows a step takes, where the user leaves that to the job.
// docs/training.md gives the rules.

#include "data/dataset.h"

namespace weft {

constexpr int64_t kUsualBatch = 4;

// The rows that each of `ranks` data-parallel ranks takes in each micro-batch, before
// fit_to_memory(). It is lower where the data would otherwise give too few steps.
int64_t choose_batch(const Dataset& data, bool seq_was_given, int64_t accum, int ranks);

// One epoch, or up to three if the examples are too few to give enough steps.
int64_t choose_epochs(const Dataset& data, int64_t step_rows);

}  // namespace weft
