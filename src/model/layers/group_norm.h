#pragma once

#include "model/builder.h"
#include "model/tape/var.h"

namespace weft {

// RMSNorm of each `dim` columns of a row, as ops::GroupNorm has it.
struct GroupNorm {
  int64_t dim = 0;
  float eps = 0;
  const Parameter* weight = nullptr;  // Optional.
  bool gates_first = false;

  Var operator()(const Var& x, const std::optional<Var>& gate = {}) const;
};

}  // namespace weft
