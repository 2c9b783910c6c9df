#pragma once

// Telling whether a resumed run, or another rank, has the same job.

#include "data/options.h"
#include "pretrained/model_files.h"
#include "train/agreement.h"
#include "train/run_state.h"
#include "train/trainer.h"

namespace weft {

// The part of it that is cheap enough for every rank. `start` has the weights that the run starts
// from, or none.
Identity sampled_identity(const TrainerSettings& settings, const RegionSource& start,
                          bool from_scratch, const Dataset& dataset, const DataOptions& data);
// What ranks compare: that, and the whole of config.json.
Description in_users_words(const Identity& identity, const Settings& config);

// Refuses, naming what changed since `stored`, a checkpoint of the run in `out`.
void require_same_run(const RunState& stored, const Identity& given, const ModelFiles& files,
                      const Path& out, bool allows_new_data);

}  // namespace weft
