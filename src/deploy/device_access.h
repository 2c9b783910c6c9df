#pragma once

// What a rootless process may do with a node's devices.

#include <string>
#include <vector>

#include "core/files.h"

namespace weft::deploy {

// Of containerd and CRI-O.
inline constexpr std::string_view kOwnershipSetting = "device_ownership_from_security_context";

// The files in `dev` through which GPUs and RDMA NICs are used.
std::vector<Path> find_device_files(const Path& dev);

// Fails, with the reason and the mend, if this process may not open one of `files`.
void require_access(const std::vector<Path>& files);

// A pod's IPC_LOCK reaches a process that isn't root only through the program's file, and then as
// permitted but not in effect. This puts it into effect, if it is there.
void take_up_ipc_lock();

}  // namespace weft::deploy
