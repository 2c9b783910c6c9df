#pragma once

// The format of a frozen matrix in four bits. It is unpacked into the arena for each matmul.

#include "weights/format.h"

namespace weft {

// Its values are 32-bit words that nothing computes with: codes, scales and tables.
Format packed_format();

// Whether its rows are whole blocks of their weights, as ops::Unpack needs them.
bool fits_packing(const Parameter& parameter, const Packing& packing);

// The words of a packed parameter, from its weights in `source`.
Tensor packed_words(const Parameter& parameter, const RegionSource& source);

}  // namespace weft
