#pragma once

// A weight in four or eight bits on the host. ops/packed_weight.h has the arithmetic.

#include <functional>

#include "ops/packed_weight.h"

namespace weft {

using ops::Packing;

// QLoRA's: 4.127 bits a weight.
inline constexpr Packing kNf4Packing{
    .block = 64, .scales = Packing::Scales::kNested, .crosses_rows = true};
// e4m3 has the range for a whole row to share a scale.
inline constexpr Packing kFp8Packing{Packing::kWholeRow, Packing::Codes::kE4M3};

struct PackedMatrix {
  int64_t rows = 0, cols = 0;
  Packing packing;

  // These three lie row after row, and may be unaligned views of a file.
  Tensor codes;   // The first of two is in the low half.
  Tensor scales;  // One for each block.
  Tensor zeros;
  std::vector<float> levels, scale_levels;
  std::vector<float> factors;  // Of each nest.
  float offset = 0;
  std::vector<int32_t> column_blocks;

  // Blocks may be tiles, of several rows. Tiles then start anew every `height` rows.
  int64_t tile_rows = 1, height = 1;
  // Its rows among the stored ones, if it is one expert's weight in a joined tensor.
  int64_t first_row = 0, row_step = 1;

  int64_t row_blocks() const { return ceil_div(cols, packing.block); }
  int64_t code_at(int64_t row, int64_t col) const { return stored_row(row) * cols + col; }
  // The number of a value's block. If the matrix is reordered, `col` counts in the blocks' order.
  int64_t block_at(int64_t row, int64_t col) const;
  float scale_of(int64_t block) const;

  // In fp32. The rows are `step` apart.
  Tensor values(int64_t row, int64_t col, int64_t row_count, int64_t col_count,
                int64_t step = 1) const;

 private:
  int64_t stored_row(int64_t row) const { return first_row + row * row_step; }
};

using FetchPacked = std::function<std::shared_ptr<const PackedMatrix>()>;

// For matrices that take work to make. One is often read in several parts, one after another, so
// the last is kept.
class LastPacked {
 public:
  LastPacked();
  FetchPacked keeping(std::function<PackedMatrix()> make) const;

 private:
  struct Kept;
  std::shared_ptr<Kept> kept_;
};

inline Tensor host_bytes(int64_t count) { return Tensor::on_host(DType::kE4M3, 1, count); }

}  // namespace weft
