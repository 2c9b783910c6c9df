#pragma once

// Floats as integers of the same order, with which a team finds a top k by taking maxima.

#include "core/numbers.h"

namespace weft::kernels {

// NaN has the lowest rank, and -0 the same as 0.
WEFT_SCALAR uint32_t rank_of(float value) {
  const auto bits = bits_as<uint32_t>(value + 0.0F);
  if ((bits & 0x7fffffffU) > 0x7f800000U) return 0;
  return (bits >> 31) != 0 ? ~bits : bits | 0x80000000U;
}

// The inverse. Ranks below that of -infinity give -infinity, and those above infinity's NaN.
WEFT_SCALAR float value_at(uint32_t rank) {
  if ((rank >> 31) != 0) return bits_as<float>(rank & 0x7fffffffU);
  return bits_as<float>(~rank < 0xff800000U ? ~rank : 0xff800000U);
}

// The largest of these belongs to the largest value, and in a tie to the lowest index.
WEFT_SCALAR uint64_t rank_with_index(float value, int index) {
  return uint64_t{rank_of(value)} << 32 | ~static_cast<uint32_t>(index);
}
WEFT_SCALAR int index_in(uint64_t rank) { return static_cast<int>(~static_cast<uint32_t>(rank)); }

}  // namespace weft::kernels
