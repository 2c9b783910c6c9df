#pragma once

#include "comm/communicator.h"

namespace weft {

// The same group, which records its messages and its waits in this_process().
std::unique_ptr<Communicator> watched(std::unique_ptr<Communicator> group);

}  // namespace weft
