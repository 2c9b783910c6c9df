#pragma once

#include "deploy/job.h"

namespace weft::deploy {

// A pod's working folder, against which relative paths are resolved.
inline constexpr char kWorkFolder[] = "/work";

struct Volume {
  std::string claim;
  Path path;
  bool read_only = false;
};

// Each of `given` is CLAIM:PATH or CLAIM:PATH:ro. Without any, the folders of --out and of --data
// get the claims weft-out and weft-data. The volume that holds --out comes first; a job whose
// checkpoints would not outlive its pods is refused.
std::vector<Volume> choose_volumes(const ClusterJob& job, const Words& given);

}  // namespace weft::deploy
