#pragma once

#include "comm/launch.h"
#include "comm/protocol.h"

namespace weft {

// Runs this process's own command line as `ranks` ranks, and waits for them, passing signals on.
// Where `launch` makes this one host of several, they are its share of the job.
Verdict spawn_ranks(const Launch& launch, int ranks, bool through_mpirun, Deadlines deadlines);

std::string random_token();

}  // namespace weft
