#pragma once

// Turns a matrix of 4-bit codes back into numbers.

#include <bit>

#include "kernels/launch.h"
#include "ops/signature.h"

namespace weft::ops {

// out = levels[code] * the scale of the code's block, where a row is cut into blocks of `block`.
//
// Under double quantization the scales are 8-bit codes too. Each kGroupBlocks blocks in a row, as
// the weight was first cut, have a factor and an offset, and a block's scale is
// scale_levels[its code] * factor + offset.
struct Unpack {
  static constexpr int64_t kLevels = 16, kScaleLevels = 256, kGroupBlocks = 256;

  int64_t block = 0;  // A power of two, and at least 8.
  Tensor codes;       // int32 [rows, cols / 8]. A byte's high half is the first of its two.
  Tensor levels;      // fp32 [1, kLevels]
  Tensor scales;      // fp32 [1, blocks], or under double quantization [groups, 2].
  // For double quantization, and together.
  Tensor scale_codes;   // int32 [1, blocks / 4, rounded up]: a byte for each block.
  Tensor scale_levels;  // fp32 [1, kScaleLevels]
  Tensor first_blocks;  // int32 [1, rows]: the place of each row's first block among the groups'.
  Tensor out;

  Signature signature() {
    require(block >= 8 && std::has_single_bit<uint64_t>(block) && out.cols % block == 0,
            "unpack: a row must be whole blocks, of a power of two");
    const int64_t blocks = out.size() / block;
    const bool nested = present(scale_codes);
    return {"unpack",
            {shaped("codes", codes, kRead, kI32, out.rows, out.cols / 8),
             shaped("levels", levels, kRead, kF32, 1, kLevels),
             shaped("scales", scales, kRead, kF32, nested ? scales.rows : 1, nested ? 2 : blocks),
             optional(indices("scale_codes", scale_codes, ceil_div(blocks, 4))),
             optional(shaped("scale_levels", scale_levels, kRead, kF32, 1, kScaleLevels), nested),
             optional(indices("first_blocks", first_blocks, out.rows), nested),
             like("out", out, kWrite, out)},
            elements(out)};
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher>
void launch(Launcher& launcher, const ops::Unpack& op) {
  const TypedView<int32_t> codes = op.codes, first_blocks = op.first_blocks;
  const TypedView<float> levels = op.levels, scales = op.scales, scale_levels = op.scale_levels;
  const TypedView<uint8_t> scale_codes = op.scale_codes;
  const int shift = std::countr_zero<uint64_t>(op.block);
  const int64_t row_blocks = op.out.cols / op.block;
  for_each_pack(launcher, op.out.rows, op.out.cols, {op.out},
                [=] WEFT_DEVICE(int64_t r, int64_t c, auto out) {
                  const int64_t in_row = c >> shift, block = r * row_blocks + in_row;
                  const int64_t group =
                      scale_codes ? (first_blocks[r] + in_row) / ops::Unpack::kGroupBlocks : 0;
                  const float scale =
                      scale_codes
                          ? scale_levels[scale_codes[block]] * scales(group, 0) + scales(group, 1)
                          : scales[block];
                  const auto word = static_cast<uint32_t>(codes(r, c / 8));
                  typename decltype(out)::Pack values;
                  for (int i = 0; i < out.kWidth; ++i)
                    values[i] = levels[word >> 4 * (((c + i) & 7) ^ 1) & 15] * scale;
                  out.store(r, c, values);
                });
}

}  // namespace weft::kernels
