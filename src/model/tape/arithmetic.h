#pragma once

// Differentiable functions of each element.

#include "model/tape/var.h"

namespace weft {

// The sum is left pending, for the next norm to compute.
Var operator+(const Var& x, const Var& update);
Var operator*(const Var& a, const Var& b);
// Overwrites x, so nothing else may read it.
Var scaled(const Var& x, float factor);
// Each equal run of columns times its own factor, of an fp32 vector. Unless the factors `learn`,
// they get no gradient, and x isn't saved.
Var scaled(const Var& x, const Parameter* factors, bool learn = true);
Var activated(ops::Nonlinearity kind, const Var& x);
// f(gate) * x
Var gated(ops::Nonlinearity kind, const Var& gate, const Var& x);

}  // namespace weft
