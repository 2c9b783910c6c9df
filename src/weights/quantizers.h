#pragma once

// Making packed matrices. The first two round a contiguous fp32 matrix.

#include "weights/packed_matrix.h"

namespace weft {

// To NF4 with double quantization, with the codes that bitsandbytes gives.
PackedMatrix quantize_nf4(const Tensor& matrix);

// To e4m3, with a scale for each row that makes its largest value the largest there is.
PackedMatrix quantize_fp8(const Tensor& matrix);

// Random codes, for a benchmark.
PackedMatrix random_packed(int64_t rows, int64_t cols, float stddev, const Packing& packing,
                           uint64_t seed);

}  // namespace weft
