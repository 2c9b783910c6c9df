#pragma once

#include "core/files.h"

namespace weft {

// What the kernel could still give this process without swapping, within the limits of its control
// group and of those above it, as a container or a Slurm job sets them. `root` holds proc and sys.
int64_t available_host_memory(const Path& root = "/");

}  // namespace weft
