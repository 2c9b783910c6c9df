#pragma once

#include "train/agreement.h"
#include "train/run.h"

namespace weft {

// What a resumed run may not change. Checkpoints store it, so its keys, and what goes into each
// value, are part of their format.
using Identity = std::map<std::string, std::string>;

// `start` has the weights that the run starts from, or none. The data must be open.
Identity identity_of(const RunOptions& options, const RegionSource& start);

// Refuses, naming what changed.
void require_same_run(const Identity& stored, const Identity& given, const Path& out);

// That, and all else that a run's ranks must agree on.
Description describe_for_ranks(const Identity& identity, const RunOptions& options,
                               const Layout& layout);

}  // namespace weft
