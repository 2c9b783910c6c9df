#pragma once

// Differentiable functions that only move values.

#include <array>

#include "model/tape/var.h"

namespace weft {

// Runs of columns of these widths, and then the rest, as views. All must be used.
std::vector<Var> split_columns(const Var& x, std::span<const int64_t> widths);
// The same, for a structured binding: const auto [q, k, v] = split(qkv, {q_width, k_width});
template <size_t N>
std::array<Var, N + 1> split(const Var& x, const int64_t (&widths)[N]) {
  const std::vector<Var> parts = split_columns(x, widths);
  return [&]<size_t... I>(std::index_sequence<I...>) {
    return std::array{parts[I]...};
  }(std::make_index_sequence<N + 1>());
}
// A view of some columns, whatever else uses x. Nothing but its own reader may overwrite it.
Var columns(const Var& x, int64_t first, int64_t count);
// Side by side.
Var concatenate(const Var& left, const Var& right);
// x itself, or a copy if it is a slice of columns.
Var contiguous(const Var& x);
// The same values in rows of `cols`, which divides x's columns or is a multiple of them. With a
// head's size, it gives each head of each token a row.
Var reshape(const Var& x, int64_t cols);
// Each row `times` times over, before the next.
Var repeat_rows(const Var& x, int64_t times);

}  // namespace weft
