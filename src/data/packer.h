#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace weft {

enum class RowPacking {
  kNone,     // One item a row.
  kInOrder,  // Each item joins the last row if it fits.
  kTight,    // Best fit, longest first.
};

// Divides items into rows whose lengths add up to at most `capacity`. Returns each row's indices.
// An item that is longer has a row to itself.
std::vector<std::vector<int32_t>> pack(std::span<const int64_t> lengths, int64_t capacity,
                                       RowPacking packing);

}  // namespace weft
