#pragma once

#include "session/job_config.h"
#include "session/options.h"
#include "train/agreement.h"

namespace weft {

// The table of a job's options, whose rows point into `config`. A command takes the sections that
// it needs.
Options job_options(JobConfig& config);

// Adds those that training takes.
void add_training_options(Options& options, JobConfig& config);

// The options that every command takes. They concern the process, and not a job in it.
struct GeneralOptions {
  bool json = false;
  std::optional<int64_t> threads;
  std::string config_file;
};
void add_general_options(Options& options, GeneralOptions& general);

// Refuses a number that the table would not have taken.
void check_ranges(JobConfig config);
// The values that run.json holds, by keyword.
Json recorded_options(JobConfig config, const Objective& objective);
// The options that decide what is generated, by name, unless they have their usual values.
Description generation_settings(const JobConfig& config);
// Refuses an option that only other objectives take.
void require_options_for(const Objective& objective, const JobConfig& config);
// For a job that scores no replies: refuses such options, since they would do nothing.
void require_no_generation(const JobConfig& config);
// The values that all ranks must agree on, by name.
Description shared_options(JobConfig config);

}  // namespace weft
