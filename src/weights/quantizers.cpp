#include "weights/quantizers.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "core/parallel.h"
#include "core/random.h"

namespace weft {
namespace {

constexpr int64_t kNestedBlocks = Packing::kNestedBlocks;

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
  for (size_t i = 0; i < given.size(); i += 2) codes[i / 2] = nearest[i] | nearest[i + 1] << 4;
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
  packed.scales = host_bytes(blocks);
  packed.factors.resize(ceil_div(blocks, kNestedBlocks));
  parallel_for(std::ssize(packed.factors), 16, [&](int64_t begin, int64_t end) {
    for (int64_t g = begin; g < end; ++g) {
      const int64_t first = g * kNestedBlocks, count = std::min(kNestedBlocks, blocks - first);
      packed.factors[g] = largest_magnitude(std::span(scales).subspan(first, count));
      const float inverse = inverse_of(packed.factors[g]);
      for (int64_t b = first; b < first + count; ++b) {
        packed.scales.data<uint8_t>()[b] =
            std::ranges::lower_bound(bounds, scales[b] * inverse) - bounds.begin();
      }
    }
  });
}

PackedMatrix blank_matrix(int64_t rows, int64_t cols, const Packing& packing) {
  return {.rows = rows,
          .cols = cols,
          .packing = packing,
          .codes = host_bytes(round_up(packing.code_bytes(rows * cols), 8)),
          .levels = {kNf4Levels.begin(), kNf4Levels.end()}};
}

}  // namespace

PackedMatrix quantize_nf4(const Tensor& matrix) {
  constexpr int64_t kBlock = kNf4Packing.block;
  PackedMatrix packed = blank_matrix(matrix.rows, matrix.cols, kNf4Packing);
  std::vector<float> scales(ceil_div(matrix.size(), kBlock));
  parallel_for(std::ssize(scales), 1024, [&](int64_t begin, int64_t end) {
    for (int64_t b = begin; b < end; ++b) {
      const std::span<const float> block(matrix.data<float>() + b * kBlock,
                                         std::min(kBlock, matrix.size() - b * kBlock));
      scales[b] = quantize_block(block, packed.codes.data<uint8_t>() + b * kBlock / 2);
    }
  });
  quantize_scales(std::move(scales), packed);
  return packed;
}

PackedMatrix quantize_fp8(const Tensor& matrix) {
  constexpr float kLargest = 448;
  PackedMatrix packed = blank_matrix(matrix.rows, matrix.cols, kFp8Packing);
  packed.scales = host_bytes(matrix.rows * kFp8Packing.scale_bytes());
  parallel_for(matrix.rows, ceil_div(1 << 16, matrix.cols), [&](int64_t begin, int64_t end) {
    for (int64_t r = begin; r < end; ++r) {
      const std::span<const float> row(matrix.row<float>(r), matrix.cols);
      const float scale = std::max(largest_magnitude(row), 1e-30F) / kLargest;
      packed.scales.data<float>()[r] = scale;
      std::ranges::transform(row, packed.codes.data<uint8_t>() + r * matrix.cols,
                             [scale](float value) { return E4M3(value / scale).bits; });
    }
  });
  return packed;
}

PackedMatrix random_packed(int64_t rows, int64_t cols, float stddev, const Packing& packing,
                           uint64_t seed) {
  PackedMatrix packed = blank_matrix(rows, cols, packing);
  // Without an exponent's highest bit, no e4m3 is NaN.
  const uint64_t mask = packing.codes == Packing::Codes::kE4M3 ? 0xbfbfbfbfbfbfbfbfU : ~0ULL;
  parallel_for(packed.codes.cols / 8, 1 << 14, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      packed.codes.data<uint64_t>()[i] = RandomKey{seed}.bits(i) & mask;
  });
  constexpr float kLevelsStddev[] = {0.52F, 74, 0.6F};  // For each kind of codes.
  const float scale = stddev / kLevelsStddev[static_cast<int>(packing.codes)];
  const int64_t blocks = rows * packed.row_blocks();
  packed.scales = host_bytes(blocks * packing.scale_bytes());
  const auto fill = [&]<class T>(const Tensor& bytes, T value) {
    std::fill_n(bytes.data<T>(), blocks, value);
  };
  if (packing.scales == Packing::Scales::kF32) {
    fill(packed.scales, scale);
  } else if (packing.scale_bytes() == 2) {
    fill(packed.scales,
         packing.scales == Packing::Scales::kF16 ? Half(scale).bits : BFloat16(scale).bits);
  } else {
    fill(packed.scales, uint8_t{0});
    packed.scale_levels.assign(Packing::kScaleLevels, scale);
    packed.factors.assign(ceil_div(blocks, kNestedBlocks), 1);
  }
  if (packing.has_zeros) fill(packed.zeros = host_bytes(blocks), int8_t{0});
  for (int64_t c = 0; c < cols && packing.is_reordered; ++c)
    packed.column_blocks.push_back(static_cast<int32_t>(c % packed.row_blocks()));
  return packed;
}

}  // namespace weft
