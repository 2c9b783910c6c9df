#pragma once

#include <algorithm>

#include "core/arena.h"
#include "ops/backend.h"

namespace weft {

// The rows that a part of a step works on, such as a micro-batch's tokens or an expert's. It
// allocates activations for them, and runs operations on them.
struct Rows {
  Backend* backend;
  Arena* arena;
  DType dtype;
  int64_t count;      // May be 0: then nothing is computed, but messages still flow.
  int64_t capacity;   // The most that there are in any micro-batch of the job.
  int64_t first = 0;  // If these are some of a pass's tokens, the place of the first among them.

  void run(ops::Op op) const {
    if (count > 0) backend->run(std::move(op));
  }

  // [count, cols]. Room is taken for `capacity` rows, so that the arena is laid out alike for every
  // batch.
  Tensor matrix(int64_t cols) const { return matrix(cols, dtype); }
  Tensor matrix(int64_t cols, DType type) const {
    return fixed(type, capacity, cols).slice_rows(0, count);
  }
  // One value for each row: [1, count].
  Tensor list(DType type) const { return matrix(1, type).flat(); }
  // A tensor whose shape doesn't depend on the batch.
  Tensor fixed(DType type, int64_t rows, int64_t cols) const {
    return Tensor::over(arena->take(rows * cols * size_of(type)), type, rows, cols);
  }
  // A contiguous copy of a tensor over these rows.
  Tensor copy_of(const Tensor& tensor, DType type) const {
    Tensor copy = matrix(tensor.cols, type);
    run(ops::Copy{tensor, copy});
    return copy;
  }

  Rows resized(int64_t new_count, int64_t new_capacity) const {
    return {backend, arena, dtype, new_count, new_capacity, first};
  }
  // Up to `size` of the rows, from `start` on.
  Rows tile(int64_t start, int64_t size) const {
    return {backend, arena, dtype, std::min(size, count - start), size, first + start};
  }
  Rows times(int64_t factor) const { return resized(count * factor, capacity * factor); }
};

}  // namespace weft
