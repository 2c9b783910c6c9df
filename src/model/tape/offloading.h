#pragma once

#include "model/tape/var.h"

namespace weft {

// Pinned buffers that go back to the pool when their last view is destroyed, since pinning is slow.
// It must outlive them.
class PinnedPool {
 public:
  // As Rows::matrix().
  Tensor take(const Rows& rows, int64_t cols, DType dtype);

 private:
  std::multimap<int64_t, Memory> idle_;  // By their bytes.
};

// Saves x in the pass's pinned memory. It leaves the device when the pass offloads its next value,
// and starts back when the backward pass reads that one. So each copy has a block to hide behind.
// The result may be called once.
SavedValue offloaded(const Var& x);

}  // namespace weft
