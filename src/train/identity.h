#pragma once

// Telling whether a resumed run, or another rank, has the same job.

#include "train/agreement.h"
#include "session/job_config.h"
#include "train/run_state.h"

namespace weft {

// The part of it that is cheap enough for every rank. `start` has the weights that the run starts
// from, or none. The data must be open.
Identity sampled_identity(const RunOptions& options, const RegionSource& start);
Description in_users_words(const Identity& identity);

// Refuses, naming what changed since `stored`.
void require_same_run(const RunState& stored, const Identity& given, const Settings& config,
                      const RunOptions& options);

// The options that a run's ranks must agree on.
Description describe_for_ranks(const RunOptions& options, const Layout& layout);

}  // namespace weft
