#include "data/packer.h"

#include <algorithm>
#include <map>
#include <numeric>

namespace weft {

std::vector<std::vector<int32_t>> pack(std::span<const int64_t> lengths, int64_t capacity,
                                       RowPacking packing) {
  std::vector<int32_t> order(lengths.size());
  std::iota(order.begin(), order.end(), 0);
  if (packing == RowPacking::kTight) {
    std::ranges::sort(order, {}, [&](int32_t item) { return std::pair(-lengths[item], item); });
  }

  std::vector<std::vector<int32_t>> rows;
  std::multimap<int64_t, size_t> open;  // The rows that may still take items, by the room left.
  for (const int32_t item : order) {
    const int64_t length = std::min(lengths[item], capacity);
    auto fit = open.lower_bound(length);
    if (fit == open.end()) {
      if (packing == RowPacking::kInOrder) open.clear();
      fit = open.emplace(capacity, rows.size());
      rows.emplace_back();
    }
    const auto [room, row] = *fit;
    open.erase(fit);
    rows[row].push_back(item);
    if (packing != RowPacking::kNone) open.emplace(room - length, row);
  }
  return rows;
}

}  // namespace weft
