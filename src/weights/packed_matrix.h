#pragma once

// A weight in four bits on the host, laid out as bitsandbytes has it.

#include "core/tensor.h"

namespace weft {

// How a frozen matrix is held in four bits. ops::Unpack has the arithmetic.
struct Packing {
  int64_t block = 0;  // The values that share a scale. 0 is a matrix that isn't packed.
  bool is_double_quantized = false;

  explicit operator bool() const { return block > 0; }
  auto operator<=>(const Packing&) const = default;
};

// QLoRA's: 4.127 bits a weight.
inline constexpr Packing kNf4Packing{64, true};

// The blocks run through the matrix row after row, and may cross from one row to the next.
struct PackedMatrix {
  int64_t rows = 0, cols = 0;
  Packing packing;
  Tensor codes;  // Bytes, each with two codes.
  std::vector<float> levels;
  std::vector<float> scales;  // Of each block or, under double quantization, of each group.
  // For double quantization.
  Tensor scale_codes;  // A byte for each block.
  std::vector<float> scale_levels;
  float offset = 0;

  int64_t blocks() const { return ceil_div(rows * cols, packing.block); }
  float scale_of(int64_t block) const;
  // In fp32. The rows are `step` apart.
  Tensor values(int64_t row, int64_t col, int64_t row_count, int64_t col_count,
                int64_t step = 1) const;
};

// Rounds a contiguous fp32 matrix to NF4 with double quantization, to the codes that bitsandbytes
// gives.
PackedMatrix quantize_nf4(const Tensor& matrix);

// NF4 with random codes, for a benchmark.
PackedMatrix random_nf4(int64_t rows, int64_t cols, float stddev, const Packing& packing,
                        uint64_t seed);

}  // namespace weft
