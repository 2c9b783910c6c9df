#pragma once

#include "ops/backend.h"

namespace weft {

// oneDNN's matmuls, and vector code chosen at run time. For a given number of threads, results
// repeat bit for bit.
std::unique_ptr<Backend> open_cpu();

}  // namespace weft
