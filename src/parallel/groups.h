#pragma once

#include "comm/communicator.h"
#include "parallel/layout.h"

namespace weft {

// The groups that one rank talks in.
struct Groups {
  // Every rank of `all` calls this.
  Groups(Communicator& all, const Layout& layout);

  Place place;
  Communicator& world;
  std::unique_ptr<Communicator> tp, dp, pp;
  std::unique_ptr<Communicator> ep;         // Share out the experts.
  std::unique_ptr<Communicator> expert_dp;  // Hold the same experts.
  std::unique_ptr<Communicator> ends;       // A pipeline's first and last stage, for tied weights.
};

}  // namespace weft
