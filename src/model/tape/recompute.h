#pragma once

#include "model/tape/var.h"

namespace weft {

// The scope of the operations that a backward pass runs only to get its activations back.
inline constexpr std::string_view kRecomputeScope = "recompute";

// Gradient checkpointing. Returns layer(x). If the pass recomputes at this `level`, only x is
// saved, and the backward pass runs the layer again. What `layer` refers to must outlive the pass.
Var checkpointed(Recompute level, const Var& x, const Layer& layer);

// Returns layer(x), computed for Pass::mlp_tile rows at a time, and again in the backward pass.
// `layer` is one function on the tape, which treats each row by itself and keeps its width. Inside
// a recomputed block, the block's second run skips this, so the tiles cost no further matmul.
Var in_tiles(const Var& x, const Layer& layer);

}  // namespace weft
