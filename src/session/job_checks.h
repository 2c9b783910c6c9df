#pragma once

// Refusals of options that contradict each other, or that would have a run write over its inputs.

#include "pretrained/model_files.h"
#include "session/job_config.h"

namespace weft {

// Needs neither the model nor the data, so it also serves a job that will run elsewhere.
void check_training_options(const JobConfig& config);
// Part of that, unless only reading the data shows whether it has a validation split.
void check_validation_options(const JobConfig& config, bool has_data);
// The checks that need to know which folders --model stands for.
void check_training_model(const JobConfig& config, const ModelFiles& model);

void require_stored_base(bool from_scratch, int64_t adapter_rank);
void require_frozen_base(const ModelOptions& options, int64_t adapter_rank);

}  // namespace weft
