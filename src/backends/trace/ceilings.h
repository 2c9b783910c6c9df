#pragma once

#include "ops/backend.h"

namespace weft::trace {

// The best that a device is seen to do. Each takes about a second to measure.
double measure_flops_per_s(Backend& backend, DType dtype);  // In large square matmuls.
double measure_bytes_per_s(Backend& backend);               // In memory-bound operations.

}  // namespace weft::trace
