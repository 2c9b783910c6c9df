#pragma once

// Differentiable functions of each element.

#include "model/tape/var.h"

namespace weft {

// The sum is left pending, for the next norm to compute.
Var operator+(const Var& x, const Var& update);
Var operator*(const Var& a, const Var& b);
// Overwrites x, so nothing else may read it.
Var scaled(const Var& x, float factor);
Var activated(ops::Nonlinearity kind, const Var& x);

}  // namespace weft
