#pragma once

// What a kernel under for_each_strip works with: N neighbouring columns, which one thread takes.

#include "kernels/view.h"

// GCC otherwise keeps a strip's sums in memory, and not in vector registers.
#if defined(__GNUC__) && !defined(__clang__) && !defined(__CUDACC__)
#define WEFT_UNROLL _Pragma("GCC unroll 16")
#else
#define WEFT_UNROLL
#endif

namespace weft::kernels {

constexpr int64_t kMostStripDepth = 256;

// N columns of a matrix, of which only the first `left` may exist. The others read as zeros.
template <int N>
class Columns {
 public:
  WEFT_SCALAR Columns(int64_t first, int64_t left)
      : first_(first), count_(N > 1 && left < N ? static_cast<int>(left) : N) {}

  WEFT_SCALAR Floats<N> load(const View& matrix, int64_t row) const {
    Floats<N> values = {};
    for (int i = 0; i < count_; ++i) values[i] = matrix(row, first_ + i);
    return values;
  }
  WEFT_SCALAR void store(const View& matrix, int64_t row, const Floats<N>& values) const {
    for (int i = 0; i < count_; ++i) matrix.put(row, first_ + i, values[i]);
  }

 private:
  int64_t first_;
  int count_;
};

// A [depth, N] matrix S in the thread's own memory, which starts as zeros. Below, x is the `depth`
// values of a row of `matrix` from the column `first` on.
template <int N>
class Strip {
 public:
  WEFT_SCALAR explicit Strip(int64_t depth) : depth_(static_cast<int>(depth)) { clear(); }

  WEFT_SCALAR Floats<N>& operator[](int i) { return rows_[i]; }
  WEFT_SCALAR void clear() {
    for (int i = 0; i < depth_; ++i) rows_[i] = {};
  }
  // Sᵀ x
  WEFT_SCALAR Floats<N> read(const View& matrix, int64_t row, int64_t first) const {
    Floats<N> sums = {};
    for (int i = 0; i < depth_; ++i) {
      const float x = matrix(row, first + i);
      WEFT_UNROLL
      for (int n = 0; n < N; ++n) sums[n] += x * rows_[i][n];
    }
    return sums;
  }
  // S = decay S + x valuesᵀ
  WEFT_SCALAR void write(float decay, const View& matrix, int64_t row, int64_t first,
                         Floats<N> values) {
    for (int i = 0; i < depth_; ++i) {
      const float x = matrix(row, first + i);
      WEFT_UNROLL
      for (int n = 0; n < N; ++n) rows_[i][n] = decay * rows_[i][n] + x * values[n];
    }
  }

 private:
  int depth_;
  Floats<N> rows_[kMostStripDepth];
};

}  // namespace weft::kernels
