#pragma once

// What a rootless process may do with a node's devices.

#include <string>
#include <vector>

#include "core/files.h"

namespace weft::deploy {

// A setting of containerd and CRI-O.
inline constexpr std::string_view kOwnershipSetting = "device_ownership_from_security_context";

// The files in `dev` through which GPUs and RDMA NICs are used.
std::vector<Path> find_device_files(const Path& dev);

// Fails, with the reason and the fix, if this process may not open one of `files`.
void require_access(const std::vector<Path>& files);

// A non-root process gets a pod's IPC_LOCK only through the program's file capabilities, and then
// it is permitted but not effective. This makes it effective, if it is permitted.
void take_up_ipc_lock();

}  // namespace weft::deploy
