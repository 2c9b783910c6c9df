#pragma once

// Values that one block makes for later ones, beside the residual stream. They work as the stream
// does under recomputation, and cross a pipeline's stages with it.

#include "model/tape/var.h"

namespace weft {

// The block must have declared it with Builder::gives(), and each taker with Builder::takes().
void give(const SideValue& side, const Var& x);
// Nothing may overwrite it.
Var take(Pass& pass, const SideValue& side);

// This rank's rows of it.
Rows rows_of(const SideValue& side, const Rows& tokens, const MeshCoordinate& place);

}  // namespace weft
