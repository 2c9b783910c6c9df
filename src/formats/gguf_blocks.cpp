#include "formats/gguf_blocks.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <map>

#include "core/parallel.h"
#include "formats/value_range.h"

namespace weft {
namespace {

constexpr int kRun = 32, kSuperBlock = 256;

float inverse_of(float scale) { return std::isnormal(scale) ? 1 / scale : 0; }
float largest_in_size(std::span<const float> values) {
  return std::ranges::max(values, {}, [](float value) { return std::abs(value); });
}

// The levels `base + step * code`, for codes from `least` to `most`.
struct Grid {
  float step, base;
  int least, most;

  int code_of(float value, float inverse_step) const {
    const float above = (value - base) * inverse_step - static_cast<float>(least);
    // It isn't negative, so this rounds it, and far faster than lround().
    return least +
           static_cast<int>(std::clamp(above + 0.5F, 0.0F, static_cast<float>(most - least)));
  }
  int code_of(float value) const { return code_of(value, inverse_of(step)); }
};

// The grid that spans the values isn't the best one. This rounds them to slightly finer and coarser
// ones, fits a line through each rounding by least squares, and keeps the line that is nearest.
// Large values count for more, since a model is more sensitive to them. Only a grid without
// negative codes has a base, and that is never above 0.
template <size_t N>
Grid fitted(std::span<const float, N> values, const Grid& spanning) {
  std::array<float, N> weights;
  float squares = 0;
  for (const float x : values) squares += x * x;
  double w = 0, wx = 0;
  for (size_t i = 0; i < N; ++i) {
    weights[i] = std::sqrt(squares / N) + std::abs(values[i]);
    w += weights[i];
    wx += weights[i] * values[i];
  }
  const auto reach = static_cast<float>(std::max(spanning.most, -spanning.least));
  Grid best = spanning;
  double most_explained = 0;  // The weighted squares of the values, less those of the errors.
  for (int trial = -7; trial <= 7; ++trial) {
    const float inverse_step =
        inverse_of(spanning.step) * (1 + static_cast<float>(trial) / 7 / reach);
    float wq = 0, wqq = 0, wqx = 0;
    for (size_t i = 0; i < N; ++i) {
      const auto q = static_cast<float>(spanning.code_of(values[i], inverse_step));
      wq += weights[i] * q;
      wqq += weights[i] * q * q;
      wqx += weights[i] * q * values[i];
    }
    const double spread = w * wqq - double{wq} * wq;
    const double base = spanning.least == 0 && spread > 1e-4 * w * wqq
                            ? std::min((wqq * wx - double{wq} * wqx) / spread, 0.0)
                            : 0;
    const double step = wqq > 0 ? (wqx - base * wq) / wqq : 0;
    if (const double explained = step * wqx + base * wx; explained > most_explained) {
      most_explained = explained;
      best = {static_cast<float>(step), static_cast<float>(base), spanning.least, spanning.most};
    }
  }
  return best;
}

struct Q8Block {
  explicit Q8Block(std::span<const float> values) {
    const float step = std::abs(largest_in_size(values)) / 127;
    scale = Half(step);
    for (int i = 0; i < kRun; ++i)
      codes[i] = static_cast<int8_t>(std::round(values[i] * inverse_of(step)));
  }

  Half scale;
  int8_t codes[kRun];
};

// A run's codes of five bits. A byte has the low bits of values i and i + 16.
struct FiveBits {
  void set(std::span<const float> values, const Grid& grid) {
    for (int i = 0; i < kRun; ++i) {
      const int code = grid.code_of(values[i]) - grid.least;
      high[i / 8] |= code >> 4 << i % 8;
      low[i % 16] |= (code & 15) << i / 16 * 4;
    }
  }

  uint8_t high[kRun / 8] = {}, low[kRun / 2] = {};
};

struct Q5Block {
  explicit Q5Block(std::span<const float> values) {
    const Grid grid{largest_in_size(values) / -16, 0, -16, 15};
    scale = Half(grid.step);
    codes.set(values, grid);
  }

  Half scale;
  FiveBits codes;
};

struct Q5BlockWithBase {
  explicit Q5BlockWithBase(std::span<const float> values) {
    const auto [least, most] = std::ranges::minmax(values);
    const Grid grid{(most - least) / 31, least, 0, 31};
    scale = Half(grid.step);
    base = Half(grid.base);
    codes.set(values, grid);
  }

  Half scale, base;
  FiveBits codes;
};

// Q4_K and Q5_K: eight runs, whose steps and bases are six-bit multiples of two units.
template <int kBits>
struct SuperBlockWithBases {
  explicit SuperBlockWithBases(std::span<const float> values) {
    constexpr int kMost = (1 << kBits) - 1, kRuns = kSuperBlock / kRun;
    std::array<Grid, kRuns> grids;
    float largest_step = 0, lowest_base = 0;
    for (size_t r = 0; r < kRuns; ++r) {
      const auto run = values.subspan(r * kRun).template first<kRun>();
      const float base = std::min(std::ranges::min(run), 0.0F);
      grids[r] = fitted(run, {(std::ranges::max(run) - base) / kMost, base, 0, kMost});
      largest_step = std::max(largest_step, grids[r].step);
      lowest_base = std::min(lowest_base, grids[r].base);
    }
    step_unit = Half(largest_step / 63);
    base_unit = Half(lowest_base / -63);
    const Grid steps{step_unit, 0, 0, 63}, bases{-static_cast<float>(base_unit), 0, 0, 63};
    for (int r = 0; r < kRuns; ++r) {
      const int step = steps.code_of(grids[r].step), base = bases.code_of(grids[r].base);
      set_multiple(0, r, step);
      set_multiple(1, r, base);
      const Grid grid{steps.step * static_cast<float>(step), bases.step * static_cast<float>(base),
                      0, kMost};
      for (int i = 0; i < kRun; ++i) {
        const int code = grid.code_of(values[r * kRun + i]);
        if (kBits == 5) codes[i] |= code >> 4 << r;
        codes[kHighBytes + r / 2 * kRun + i] |= (code & 15) << r % 2 * 4;
      }
    }
  }

  // The first four runs' multiples have a byte each, whose spare bits top up the later runs'
  // nibbles. `which` is 0 for a step and 1 for a base.
  void set_multiple(int which, int run, int multiple) {
    multiples[4 * which + run % 4] |= run < 4 ? multiple : multiple >> 4 << 6;
    if (run >= 4) multiples[run + 4] |= (multiple & 15) << 4 * which;
  }

  static constexpr int kHighBytes = kBits == 5 ? kSuperBlock / 8 : 0;
  Half step_unit, base_unit;
  uint8_t multiples[12] = {};
  uint8_t codes[kHighBytes + kSuperBlock / 2] = {};  // The fifth bits, and then the low four.
};

// Sixteen short runs, whose steps are signed eight-bit multiples of one unit.
struct Q6SuperBlock {
  static constexpr size_t kShort = 16;

  explicit Q6SuperBlock(std::span<const float> values) {
    std::array<float, kSuperBlock / kShort> best;
    for (size_t r = 0; r < best.size(); ++r) {
      const auto run = values.subspan(r * kShort).first<kShort>();
      best[r] = fitted(run, {largest_in_size(run) / -32, 0, -32, 31}).step;
    }
    unit = Half(largest_in_size(best) / -128);
    const Grid steps{unit, 0, -128, 127};
    for (size_t r = 0; r < best.size(); ++r)
      multiples[r] = static_cast<int8_t>(steps.code_of(best[r]));
    for (int i = 0; i < kSuperBlock; ++i) {
      const int run = i / kShort;
      const Grid grid{steps.step * static_cast<float>(multiples[run]), 0, -32, 31};
      const int code = grid.code_of(values[i]) + 32, half = i / 128, place = i % 128;
      low[half * 64 + place % 64] |= (code & 15) << place / 64 * 4;
      high[half * 32 + place % 32] |= code >> 4 << place / 32 * 2;
    }
  }

  uint8_t low[kSuperBlock / 2] = {}, high[kSuperBlock / 4] = {};
  int8_t multiples[kSuperBlock / kShort] = {};
  Half unit;
};

template <class Block, int kValues>
constexpr GgufBlockFormat format_with(float reach) {
  return {kValues, sizeof(Block), reach * kLargestHalf, [](const float* values, void* block) {
            const Block made({values, kValues});
            std::memcpy(block, &made, sizeof made);
          }};
}

}  // namespace

const GgufBlockFormat* block_format_of(GgufType type) {
  static const std::map<GgufType, GgufBlockFormat> kFormats = {
      {GgufType::kQ8_0, format_with<Q8Block, kRun>(127)},
      {GgufType::kQ5_0, format_with<Q5Block, kRun>(1)},
      {GgufType::kQ5_1, format_with<Q5BlockWithBase, kRun>(1)},
      {GgufType::kQ4_K, format_with<SuperBlockWithBases<4>, kSuperBlock>(1)},
      {GgufType::kQ5_K, format_with<SuperBlockWithBases<5>, kSuperBlock>(1)},
      {GgufType::kQ6_K, format_with<Q6SuperBlock, kSuperBlock>(1)}};
  const auto found = kFormats.find(type);
  return found != kFormats.end() ? &found->second : nullptr;
}

std::string to_blocks(std::span<const float> values, const GgufBlockFormat& format) {
  const int64_t count = std::ssize(values) / format.values;
  std::string blocks(count * format.bytes, 0);
  parallel_for(count, 256, [&](int64_t begin, int64_t end) {
    for (int64_t b = begin; b < end; ++b)
      format.quantize(&values[b * format.values], &blocks[b * format.bytes]);
  });
  return blocks;
}

}  // namespace weft
