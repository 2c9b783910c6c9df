#pragma once

#include <memory>
#include <string>

#include "ops/backend.h"

namespace weft {

// "auto", or a kind with an optional ":N". A device that was named is never replaced by another:
// if it can't be opened, the error says why. Without ":N", a host's ranks take its accelerators in
// turn.
std::unique_ptr<Backend> open_device(std::string_view name, int local_rank = 0);

// The kind that open_device would open.
DeviceKind device_kind(std::string_view name);

// Fails, with the reason and the fix, when there is none.
int count_devices(std::string_view kind);

}  // namespace weft
