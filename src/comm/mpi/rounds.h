#pragma once

#include "comm/communicator.h"
#include "comm/mpi/progress.h"

namespace weft::mpi {

// The calls that carry a message of host tensors, which the caller keeps alive.
std::deque<Task::Round> rounds_of(const comm::Message& message, MPI_Comm comm, int rank, int size);

}  // namespace weft::mpi
