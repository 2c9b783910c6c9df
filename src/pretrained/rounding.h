#pragma once

// Rounding fp32 weights to 16 bits without erasing what they have learned.

#include "weights/parameter.h"

namespace weft {

// A model that was published in 16 bits has every weight exactly on a 16-bit value, and a
// fine-tune moves most of them by less than half the gap to the next. Rounding to nearest would put
// those back. So a tensor whose values crowd around the 16-bit ones is rounded stochastically,
// which keeps the update on average, keyed by seed, name and position. Any other is rounded to
// nearest, which has half the squared error.
//
// Gives `source` with its `weights` rounded as they are read, or as it is if `dtype` is fp32.
RegionSource rounded_keeping_updates(const RegionSource& source, const std::vector<Weight>& weights,
                                     DType dtype, uint64_t seed);

}  // namespace weft
