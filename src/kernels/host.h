#pragma once

// The launcher for the host's threads. How work is cut up doesn't depend on their number, so
// neither do the results.

#include "core/parallel.h"
#include "kernels/ordered_sums.h"
#include "kernels/team.h"

namespace weft::kernels {

struct OneThread {
  using Sum = double;  // One thread adds up a whole row, so a float would lose too much.

  int lane() const { return 0; }
  int size() const { return 1; }
  template <class Visit>
  void each(int count, const Visit& visit) const {
    for (int i = 0; i < count; ++i) visit(i);
  }
  template <class T>
  T total(T value) const {
    return value;
  }
  template <class T>
  T maximum(T value) const {
    return value;
  }
  int total_before(int /*value*/) const { return 0; }
  void barrier() const {}
};

class HostLauncher {
 public:
  static constexpr int kPack = 8;
  using Bf16View = PackedView<kPack>;

  // Long rows are cut into pieces too, so that all threads share a single one.
  template <int N, class Body>
  void for_each_pack(int64_t rows, int64_t cols, const Body& body) {
    const int64_t pieces = ceil_div(cols, kPiece);
    parallel_for(rows * pieces, ceil_div(kPiece, cols), [&](int64_t begin, int64_t end) {
      const Body own = body;  // No store can change a local copy, so it stays in registers.
      for (int64_t i = begin; i < end; ++i) {
        const int64_t row = i / pieces, first = i % pieces * kPiece;
        const int64_t last = std::min(cols, first + kPiece);
        for (int64_t col = first; col < last; col += N) own(row, col);
      }
    });
  }

  template <class Body>
  void for_each_row(int64_t rows, int64_t cols, const Body& body) {
    parallel_for(rows, ceil_div(kPiece, cols), [&](int64_t begin, int64_t end) {
      const Body own = body;
      for (int64_t row = begin; row < end; ++row) own(Team<OneThread>(), row);
    });
  }

  static constexpr int kStrip = 16;
  template <class Body>
  void for_each_strip(int64_t rows, int64_t cols, const Body& body) {
    const int64_t strips = ceil_div(cols, kStrip);
    parallel_for(rows * strips, 1, [&](int64_t begin, int64_t end) {
      const Body own = body;
      for (int64_t i = begin; i < end; ++i) own(i / strips, i % strips * kStrip);
    });
  }

  template <int N, class Body>
  void add_column_sums(int64_t rows, int64_t cols, float* totals, const Body& body) {
    Tensor partial;
    add_column_sums_in_order<N>(*this, rows, cols, totals, body, [&](int64_t count) {
      partial = Tensor::on_host(DType::kF32, 1, count);
      return partial.data<float>();
    });
  }

  void* scratch(int64_t bytes) {
    scratch_ = allocate_host(bytes);
    return scratch_.get();
  }

 private:
  static constexpr int64_t kPiece = 1 << 14;  // The elements that are worth handing to a thread.

  Memory scratch_;
};

}  // namespace weft::kernels
