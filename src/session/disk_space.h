#pragma once

#include <vector>

#include "core/files.h"

namespace weft {

// What a run has yet to write.
struct DiskNeed {
  int64_t checkpoint = 0, model = 0;           // The bytes of one.
  int64_t shards = 1;                          // The most files that a checkpoint is divided among.
  int64_t held = 0, to_save = 0, to_keep = 0;  // Checkpoints.
  std::vector<Path>
      replaced;  // An earlier run's checkpoints, which go once this one has its first.
};

// Refuses a run that would fill the disk before its model is written.
void require_room(const Path& out, const Path& checkpoints, const DiskNeed& need);

}  // namespace weft
