#pragma once

#include <span>

#include "cluster/collectives.h"
#include "cluster/tuner/interface.h"

namespace weft {

// Chooses algorithms and protocols for one communicator. Every rank must make the same choice, so
// nothing here depends on the host.
class Tuner {
 public:
  Tuner(const Machine& machine, int ranks, int nodes);

  // Edits NCCL's table, which has `protocols` columns.
  void choose(nccl::Collective collective, size_t bytes, std::span<float> table, int protocols);

 private:
  std::optional<Machine> job_;  // Absent where the machine file doesn't describe these ranks.
  Team team_;
  bool only_simple_;
  std::array<std::optional<std::pair<int, int>>, 3>
      last_told_;  // For each pattern: our choice, and NCCL's.
};

}  // namespace weft
