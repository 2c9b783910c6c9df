#pragma once

#include "model/tape/var.h"

namespace weft {

// The scope of the operations that a backward pass runs only to get its activations back.
inline constexpr std::string_view kRecomputeScope = "recompute";

// Gradient checkpointing. Returns layer(x). If the pass recomputes at this `level`, only x is
// saved, and the backward pass runs the layer again. What `layer` refers to must outlive the pass.
Var checkpointed(Recompute level, const Var& x, const Layer& layer);

}  // namespace weft
