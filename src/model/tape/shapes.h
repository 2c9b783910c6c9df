#pragma once

// Differentiable functions that only move values.

#include "model/tape/var.h"

namespace weft {

// The first `cols` columns and the rest, as views. Both must be used.
std::pair<Var, Var> split(const Var& x, int64_t cols);
// Side by side.
Var concatenate(const Var& left, const Var& right);
// x itself, or a copy if it is a slice of columns.
Var contiguous(const Var& x);
// The same values in rows of `cols`, which divides x's columns or is a multiple of them. With a
// head's size, it gives each head of each token a row.
Var reshape(const Var& x, int64_t cols);
// Cut off after `cols` columns, or padded with zeros up to them.
Var resize_columns(const Var& x, int64_t cols);
// Each row `times` times over, before the next.
Var repeat_rows(const Var& x, int64_t times);

}  // namespace weft
