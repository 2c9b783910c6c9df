#pragma once

// The two ends of a tensor-parallel layer. The backward of each is the other.

#include "model/tape/var.h"

namespace weft {

// Into the layer: from this rank's rows of the residual stream to all the tokens. Under sequence
// parallelism that is an all-gather. Inside the layer, each rank has a part of each gradient.
Var gather_tokens(const Var& x);

// Out of it: sums the ranks' partial results into this rank's rows of the stream, by an all-reduce
// or a reduce-scatter. It overwrites `partial`.
Var sum_over_ranks(const Var& partial);

}  // namespace weft
