#pragma once

#include "comm/communicator.h"
#include "parallel/layout.h"

namespace weft {

// The process groups that one rank belongs to.
struct Groups {
  // Every rank of `all` calls this.
  Groups(Communicator& all, const Layout& layout);
  // Those of a job on one device.
  static const Groups& alone();

  MeshCoordinate place;
  Communicator& world;
  std::unique_ptr<Communicator> tp, cp, pp;
  std::shared_ptr<Communicator> dp;         // The ranks that have different rows.
  std::shared_ptr<Communicator> replicas;   // Those of dp × cp, which hold the same weights.
  std::unique_ptr<Communicator> ep;         // The ranks among which the experts are sharded.
  std::unique_ptr<Communicator> expert_dp;  // The ranks that hold the same experts.
  std::unique_ptr<Communicator> ends;       // A pipeline's first and last stage, for tied weights.
};

}  // namespace weft
