#pragma once

// How many rows a step takes and how they are divided, where the user leaves that to the job.
// docs/training.md gives the rules.

#include "data/dataset.h"
#include "session/job_config.h"
#include "train/memory_plan.h"

namespace weft {

constexpr int64_t kUsualBatch = 4;

// The rows that each of `ranks` data-parallel ranks takes in each micro-batch, before
// fit_to_memory(). It is lower where the data would otherwise give too few steps.
int64_t choose_batch(const Dataset& data, bool seq_was_given, int64_t accum, int ranks);

// One epoch, or up to three if the examples are too few to give enough steps.
int64_t choose_epochs(const Dataset& data, int64_t step_rows);

// Sets what the user left open of batch, accum and recompute to the fastest values that fit every
// rank, with the same rows in a step. No micro-batch has more than `most_rows`. Every rank calls
// it. If nothing fits, it leaves the values that take least memory, for require_memory() to refuse.
void fit_to_memory(TrainerSettings& settings, const StepOptions& given, const Groups& groups,
                   const DeviceInfo& device, std::optional<int64_t> most_rows = {});

}  // namespace weft
