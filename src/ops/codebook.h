#pragma once

// The 8-bit numbers that hold AdamW's moments. A value is one of 256 levels times the scale of its
// block. The levels are bitsandbytes' dynamic ones, which span seven decades below 1.

#include <cmath>

#include "core/tensor.h"

namespace weft::ops {

struct Codebook {
  static constexpr int kLevels = 256;
  static constexpr int64_t kBlock = 256;  // The values that share a scale.
  // Magnitudes from 2^-24 to 1 fall into cells, by their top 16 bits. No cell has two bounds.
  static constexpr int kFirstCell = (127 - 24) << 7, kCells = (24 << 7) + 4;

  float levels[kLevels];         // Ascending.
  float bounds[kLevels];         // Halfway from each level to the next.
  int32_t zero;                  // The code of 0, and so the number of negative levels.
  uint8_t lowest_codes[kCells];  // Of each cell's start.

  static const Codebook& of_means();      // From -0.993 to 1.
  static const Codebook& of_variances();  // From 0 to 1.

  // A block's scale is its value of the largest magnitude, with its sign. That value is then held
  // exactly, so decoding a block and encoding it again changes nothing.
  static WEFT_SCALAR float scale_between(float least, float most) {
    return most >= -least ? most : least;
  }

  WEFT_SCALAR float decode(uint8_t code, float scale) const { return levels[code] * scale; }
  // Takes the nearest level, except that a variance never rounds to zero. Its mean might not, and
  // the next step would then be mean / eps.
  WEFT_SCALAR uint8_t encode(float value, float scale) const {
    if (value == 0) return static_cast<uint8_t>(zero);
    const float x = value / scale;
    const auto bits = bits_as<int32_t>(x);
    const int cell = (bits >> 16 & 0x7fff) - kFirstCell;
    int code = lowest_codes[cell < 0 ? 0 : cell < kCells ? cell : kCells - 1];
    // These two go either way at random, so they are written without branches.
    code += static_cast<int>(fabsf(x) > bounds[code]);
    code += bits >> 31 & 2 * (zero - code);
    const int least = zero == 0 ? 1 : 0;
    return static_cast<uint8_t>(code < least ? least : code);
  }

  // One thread's way with a whole block. Returns its scale.
  WEFT_SCALAR float encode_block(const float* values, int64_t count, uint8_t* codes) const {
    float least = 0, most = 0;
    for (int64_t i = 0; i < count; ++i) {
      least = values[i] < least ? values[i] : least;
      most = values[i] > most ? values[i] : most;
    }
    const float scale = scale_between(least, most);
    for (int64_t i = 0; i < count; ++i) codes[i] = encode(values[i], scale);
    return scale;
  }

  // On the host. `codes` is int32 [1, n / 4] with a byte for each value, and `scales` is fp32
  // [1, n / kBlock, rounded up]. The first takes fp32 [1, n], and the second gives a run of that.
  void encode_all(const Tensor& values, const Tensor& codes, const Tensor& scales) const;
  Tensor decode_run(const Tensor& codes, const Tensor& scales, int64_t first, int64_t count) const;

  // On the host, as ops::records() describes it.
  Tensor record() const;
};

}  // namespace weft::ops
