#pragma once

#include "model/layers/mlp.h"
#include "model/layers/router.h"

namespace weft {

// Each token's weighted sum of what its experts make of it. `experts` are this rank's.
//
// Under expert parallelism, an all-to-all carries the copies to the ranks that hold their experts,
// and another brings the results back. A rank has room for a little more than an even share, and
// takes the rest in further rounds, so no token is dropped. The host waits for the device, because
// the messages' sizes depend on the routing.
Var through_experts(const Var& x, const Routes& routes, const Mlp& experts);

}  // namespace weft
