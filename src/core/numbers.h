#pragma once

// Scalar types and integer helpers. Device compilers include this too.

#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define WEFT_SCALAR __host__ __device__ inline
#else
// Inlining is forced, because loops compiled for another instruction set would otherwise make
// calls.
#define WEFT_SCALAR __attribute__((always_inline)) inline
#endif

namespace weft {

WEFT_SCALAR constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
WEFT_SCALAR constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

template <class To, class From>
WEFT_SCALAR To bits_as(From from) {
  return __builtin_bit_cast(To, from);
}

// Both 16-bit types round to nearest, ties to even, and keep NaN and infinity.
struct BFloat16 {
  uint16_t bits;

  BFloat16() = default;
  WEFT_SCALAR explicit BFloat16(float value) : bits(bits_of(value)) {}
  static WEFT_SCALAR uint16_t bits_of(float value) {
    const auto wide = bits_as<uint32_t>(value);
    const bool nan = (wide & 0x7fffffffU) > 0x7f800000U;
    return static_cast<uint16_t>(nan ? 0x7fc0U : (wide + 0x7fffU + ((wide >> 16) & 1)) >> 16);
  }
  WEFT_SCALAR operator float() const { return bits_as<float>(uint32_t{bits} << 16); }
};

struct Half {
  uint16_t bits;

  Half() = default;
  WEFT_SCALAR explicit Half(float value) {
    const auto wide = bits_as<uint32_t>(value);
    const uint32_t size = wide & 0x7fffffffU;
    uint32_t narrow = 0;
    if (size >= 0x47800000U) {
      narrow = size > 0x7f800000U ? 0x7e00U : 0x7c00U;
    } else if (size < 0x38800000U) {  // Subnormal: floats near 0.5 have the same spacing, 2^-24.
      narrow = bits_as<uint32_t>(bits_as<float>(size) + 0.5F) - 0x3f000000U;
    } else {
      narrow = (size - 0x38000000U + 0xfffU + ((size >> 13) & 1)) >> 13;
    }
    bits = static_cast<uint16_t>(narrow | ((wide >> 16) & 0x8000U));
  }
  WEFT_SCALAR operator float() const {
    const uint32_t size = bits & 0x7fffU;
    uint32_t wide = (size << 13) + (size >= 0x7c00U ? 0x70000000U : 0x38000000U);
    if (size < 0x400U) wide = bits_as<uint32_t>(static_cast<float>(size) * 0x1p-24F);
    return bits_as<float>(wide | ((bits & 0x8000U) << 16));
  }
};

// The two 8-bit types of the OCP's specification. Both round to nearest, ties to even; a value too
// large becomes the largest, and NaN stays NaN.
template <int kFraction, int kBias, uint8_t kLargest>
struct Float8 {
  uint8_t bits;

  Float8() = default;
  WEFT_SCALAR explicit Float8(float value) {
    const auto wide = bits_as<uint32_t>(value);
    const uint32_t size = wide & 0x7fffffffU;
    uint32_t narrow = 0x7f;
    if (size < uint32_t{128 - kBias} << 23) {  // Subnormal: floats near kMagic have its spacing.
      narrow = bits_as<uint32_t>(bits_as<float>(size) + bits_as<float>(kMagic)) - kMagic;
    } else if (size <= 0x7f800000U) {
      narrow = (size - kRebias + (1U << (kShift - 1)) - 1 + ((size >> kShift) & 1)) >> kShift;
      narrow = narrow < kLargest ? narrow : kLargest;
    }
    bits = static_cast<uint8_t>(narrow | ((wide >> 24) & 0x80U));
  }
  WEFT_SCALAR operator float() const {
    const uint32_t size = bits & 0x7fU;
    uint32_t wide = size > kLargest ? 0x7fc00000U : (size << kShift) + kRebias;
    if (size < 1U << kFraction)
      wide = bits_as<uint32_t>(bits_as<float>(kMagic + size) - bits_as<float>(kMagic));
    return bits_as<float>(wide | (uint32_t{bits & 0x80U} << 24));
  }

 private:
  static constexpr int kShift = 23 - kFraction;
  static constexpr uint32_t kRebias = uint32_t{127 - kBias} << 23;
  static constexpr uint32_t kMagic = uint32_t{128 - kBias + kShift} << 23;
};
using E4M3 = Float8<3, 7, 0x7e>;
using E5M2 = Float8<2, 15, 0x7b>;

}  // namespace weft
