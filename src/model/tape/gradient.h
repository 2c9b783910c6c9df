#pragma once

#include <utility>

#include "ops/arena_rows.h"

namespace weft {

// Whether nothing else refers to this memory, so that it may be overwritten.
inline bool is_only_reference(const Tensor& tensor) { return tensor.memory.use_count() == 1; }

struct Gradient {
  Tensor values;
  // fp32 [1, cols], if a kernel has found them on its way. They are the gradient of a bias.
  Tensor column_sums;
  bool is_shared = false;  // A sum has given the same tensor to both of its terms.

  bool may_overwrite() const { return !is_shared || is_only_reference(values); }
  // The values, or a copy of them, for a backward that works in place.
  Tensor to_overwrite(const Rows& rows) const {
    return may_overwrite() ? values : rows.copy_of(values, values.dtype);
  }
};

// Where the gradient of one value adds up during the backward pass. It doesn't keep the value
// alive.
class GradientSlot {
 public:
  GradientSlot(const Rows& rows, int64_t cols, DType dtype)
      : rows_(rows), cols_(cols), dtype_(dtype) {}

  void add(Gradient grad);
  // The sum so far, which may be absent. The slot is then empty.
  Gradient take() { return std::exchange(sum_, {}); }
  // The same if it may be overwritten, for a kernel that can add to it. Otherwise it is absent, and
  // stays in the slot.
  Tensor take_to_add_to() { return sum_.may_overwrite() ? take().values : Tensor(); }

  // Where a kernel should write a gradient before it is added. By default that is new memory. For
  // some of a wider value's columns it is those of the wider gradient, which saves a copy.
  Tensor room() { return room_ ? std::exchange(room_, {})() : rows_.matrix(cols_, dtype_); }
  void set_room(std::function<Tensor()> room) { room_ = std::move(room); }

  bool wants_column_sums = false;  // The value has a trained bias in it.

 private:
  Rows rows_;
  int64_t cols_;
  DType dtype_;
  Gradient sum_;
  std::function<Tensor()> room_;  // Good for one use.
};

using Slot = std::shared_ptr<GradientSlot>;

// Zeros for a kernel to add Gradient::column_sums to, or nothing if they are not `wanted`.
Tensor column_sums_if(bool wanted, const Rows& rows, int64_t cols);

}  // namespace weft
