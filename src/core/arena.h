#pragma once

#include <map>

#include "core/tensor.h"

namespace weft {

// Allocates from one block of memory, and frees each allocation when its last view is destroyed.
// Offsets depend only on the order and sizes of the requests, never on the capacity, so the peak of
// a dry run is exactly the capacity that the real run needs. The arena must outlive its
// allocations.
class Arena {
 public:
  static constexpr int64_t kAlignment = 256;
  static constexpr int64_t kUnlimited = int64_t{1} << 60;  // For a dry run.

  Arena(Memory block, int64_t capacity) : block_(std::move(block)), capacity_(capacity) {}
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;

  Memory take(int64_t bytes);
  int64_t peak() const { return peak_; }
  void forget_peak() { peak_ = top_; }
  int64_t in_use() const;

 private:
  void give_back(int64_t offset, int64_t bytes);

  Memory block_;
  int64_t capacity_;
  int64_t top_ = 0;  // Everything from here on is free.
  int64_t peak_ = 0;
  std::map<int64_t, int64_t> holes_;  // Offset to size, below top_; no two touch.
};

}  // namespace weft
