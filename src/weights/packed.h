#pragma once

// The format of a frozen matrix in four or eight bits. A matmul of few rows reads it as it is, and
// for any other it is unpacked into the arena.

#include "weights/format.h"

namespace weft {

// Its values are 32-bit words that nothing computes with: codes, scales and tables.
Format packed_format();

// How a parameter is held whose weights are packed as `stored`, if it can be. Where its rows begin
// inside a block, it has smaller blocks, which repeat their scales.
Packing fitted(const Packing& stored, const Parameter& parameter);

// The words of a packed parameter, from its weights in `source`.
Tensor packed_words(const Parameter& parameter, const RegionSource& source);

}  // namespace weft
