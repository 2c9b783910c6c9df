#pragma once

#include <algorithm>

#include "kernels/view.h"

namespace weft::kernels {

// A launcher's add_column_sums without atomics, so that a run repeats bit for bit. Slices of the
// rows are summed side by side, and then the slices in order. room(count) gives that many floats.
template <int N, class Launcher, class Body, class Room>
void add_column_sums_in_order(Launcher& launcher, int64_t rows, int64_t cols, float* totals,
                              const Body& body, const Room& room) {
  const int64_t height = std::max<int64_t>(8, ceil_div(rows, 128));
  const int64_t slices = ceil_div(rows, height);
  float* partial = room(slices * cols);
  launcher.template for_each_pack<N>(slices, cols, [=](int64_t slice, int64_t c) {
    Floats<N> sums = {};
    for (int64_t r = slice * height; r < (slice + 1) * height && r < rows; ++r) sums += body(r, c);
    for (int i = 0; i < N; ++i) partial[slice * cols + c + i] = sums[i];
  });
  launcher.template for_each_pack<N>(1, cols, [=](int64_t, int64_t c) {
    Floats<N> sums = {};
    for (int64_t slice = 0; slice < slices; ++slice) {
      for (int i = 0; i < N; ++i) sums[i] += partial[slice * cols + c + i];
    }
    for (int i = 0; i < N; ++i) totals[c + i] += sums[i];
  });
}

}  // namespace weft::kernels
