#pragma once

#include <optional>
#include <vector>

#include "core/files.h"

namespace weft::trace {

struct Difference {
  std::string name;
  double absolute = 0;  // The largest among the elements.
  double relative = 0;  // That, over the largest magnitude in either tensor.
  std::string fault;    // Empty if the two agree.
};

struct Comparison {
  double tolerance = 0;
  std::vector<Difference> tensors;  // In the order of execution.

  const Difference* first_mismatch() const;
};

// Two dumps, or any folders of .npy files. Without a `tolerance` for the relative error, it is
// chosen by the dumps' precision. Integers must be equal, and NaN never agrees.
Comparison compare_dumps(const Path& a, const Path& b, std::optional<double> tolerance);

}  // namespace weft::trace
