#include "weights/packed_matrix.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/parallel.h"
#include "core/random.h"
#include "ops/unpack.h"

namespace weft {
namespace {

constexpr int64_t kGroupBlocks = ops::Unpack::kGroupBlocks;

// Quantiles of the normal distribution, from the QLoRA paper.
constexpr std::array<float, 16> kNf4Levels = {
    -1.0F,           -0.69619280100F, -0.52507305145F, -0.39491748810F,
    -0.28444138169F, -0.18477343023F, -0.09105003625F, 0.0F,
    0.07958029956F,  0.16093020141F,  0.24611230195F,  0.33791524172F,
    0.44070982933F,  0.56261700392F,  0.72295683622F,  1.0F};

// The levels of the scales' codes: 0, 1, and of either sign the middles of 64 equal steps from 0.1
// to 1, of 32 steps in the decade below that, and so on for seven decades.
std::vector<float> dynamic_levels() {
  std::vector<float> levels = {0, 1};
  double decade = 1;
  for (int steps = 64; steps >= 1; steps /= 2, decade /= 10) {
    for (int i = 0; i < steps; ++i) {
      const auto level = static_cast<float>(decade * (0.1 + 0.9 * (i + 0.5) / steps));
      levels.insert(levels.end(), {level, -level});
    }
  }
  std::ranges::sort(levels);
  return levels;
}

float largest_magnitude(std::span<const float> values) {
  float largest = 0;
  for (const float value : values) largest = std::max(largest, std::abs(value));
  return largest;
}

// What a block is multiplied by, so that it lies within [-1, 1].
float inverse_of(float largest) { return 1 / std::max(largest, 1e-38F); }

Tensor host_bytes(int64_t count) { return Tensor::on_host(DType::kE4M3, 1, count); }

// Gives each value the nearest level, the lower one in a tie. Returns the block's scale. The loops
// have fixed lengths, so that the compiler vectorizes them.
float quantize_block(std::span<const float> given, uint8_t* codes) {
  std::array<float, kNf4Packing.block> values{};
  std::ranges::copy(given, values.begin());
  const float scale = largest_magnitude(values), inverse = inverse_of(scale);
  for (float& value : values) value *= inverse;
  std::array<int32_t, kNf4Packing.block> nearest{};
  for (size_t level = 1; level < kNf4Levels.size(); ++level) {
    const float bound = (kNf4Levels[level - 1] + kNf4Levels[level]) / 2;
    for (size_t i = 0; i < values.size(); ++i) nearest[i] += values[i] > bound ? 1 : 0;
  }
  for (size_t i = 0; i < given.size(); i += 2) codes[i / 2] = nearest[i] << 4 | nearest[i + 1];
  return scale;
}

void quantize_scales(std::vector<float> scales, PackedMatrix& packed) {
  const int64_t blocks = std::ssize(scales);
  packed.offset = static_cast<float>(std::accumulate(scales.begin(), scales.end(), 0.0) /
                                     static_cast<double>(blocks));
  for (float& scale : scales) scale -= packed.offset;
  packed.scale_levels = dynamic_levels();
  std::vector<float> bounds(packed.scale_levels.size() - 1);
  for (size_t i = 0; i < bounds.size(); ++i)
    bounds[i] = (packed.scale_levels[i] + packed.scale_levels[i + 1]) / 2;
  packed.scale_codes = host_bytes(blocks);
  packed.scales.resize(ceil_div(blocks, kGroupBlocks));
  parallel_for(std::ssize(packed.scales), 16, [&](int64_t begin, int64_t end) {
    for (int64_t g = begin; g < end; ++g) {
      const int64_t first = g * kGroupBlocks, count = std::min(kGroupBlocks, blocks - first);
      packed.scales[g] = largest_magnitude(std::span(scales).subspan(first, count));
      const float inverse = inverse_of(packed.scales[g]);
      for (int64_t b = first; b < first + count; ++b) {
        packed.scale_codes.data<uint8_t>()[b] =
            std::ranges::lower_bound(bounds, scales[b] * inverse) - bounds.begin();
      }
    }
  });
}

PackedMatrix blank_nf4(int64_t rows, int64_t cols, const Packing& packing) {
  return {rows,
          cols,
          packing,
          host_bytes(round_up(ceil_div(rows * cols, 2), 8)),
          {kNf4Levels.begin(), kNf4Levels.end()}};
}

}  // namespace

float PackedMatrix::scale_of(int64_t block) const {
  if (!packing.is_double_quantized) return scales[block];
  return scale_levels[scale_codes.data<uint8_t>()[block]] * scales[block / kGroupBlocks] + offset;
}

Tensor PackedMatrix::values(int64_t row, int64_t col, int64_t row_count, int64_t col_count,
                            int64_t step) const {
  Tensor result = Tensor::on_host(DType::kF32, row_count, col_count);
  parallel_for(row_count, ceil_div(1 << 16, col_count), [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      auto* out = result.row<float>(r);
      const int64_t first = (row + r * step) * cols + col;
      for (int64_t i = first; i < first + col_count;) {
        const float scale = scale_of(i / packing.block);
        for (const int64_t stop = std::min(first + col_count, round_up(i + 1, packing.block));
             i < stop; ++i)
          *out++ = levels[codes.data<uint8_t>()[i / 2] >> (i % 2 == 0 ? 4 : 0) & 15] * scale;
      }
    }
  });
  return result;
}

PackedMatrix quantize_nf4(const Tensor& matrix) {
  constexpr int64_t kBlock = kNf4Packing.block;
  PackedMatrix packed = blank_nf4(matrix.rows, matrix.cols, kNf4Packing);
  std::vector<float> scales(packed.blocks());
  parallel_for(packed.blocks(), 1024, [&](int64_t begin, int64_t end) {
    for (int64_t b = begin; b < end; ++b) {
      const std::span<const float> block(matrix.data<float>() + b * kBlock,
                                         std::min(kBlock, matrix.size() - b * kBlock));
      scales[b] = quantize_block(block, packed.codes.data<uint8_t>() + b * kBlock / 2);
    }
  });
  quantize_scales(std::move(scales), packed);
  return packed;
}

PackedMatrix random_nf4(int64_t rows, int64_t cols, float stddev, const Packing& packing,
                        uint64_t seed) {
  PackedMatrix packed = blank_nf4(rows, cols, packing);
  parallel_for(packed.codes.cols / 8, 1 << 14, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      packed.codes.data<uint64_t>()[i] = RandomKey{seed}.bits(i);
  });
  constexpr float kLevelsStddev = 0.52F;
  packed.scales.assign(packed.blocks(), stddev / kLevelsStddev);
  if (packing.is_double_quantized) quantize_scales(packed.scales, packed);
  return packed;
}

}  // namespace weft
