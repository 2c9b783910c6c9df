#pragma once

#include <cmath>
#include <string_view>

#include "core/numbers.h"

namespace weft {

// Counter-based randomness: a value is a function of (key, position), so results depend neither
// on the order of the draws nor on how they are divided among threads and devices.
struct RandomKey {
  uint64_t state = 0;

  // SplitMix64's output function.
  static WEFT_SCALAR uint64_t mix(uint64_t x) {
    x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ULL;
    x = (x ^ (x >> 27)) * 0x94d049bb133111ebULL;
    return x ^ (x >> 31);
  }

  WEFT_SCALAR uint64_t bits(uint64_t position) const {
    return mix(mix(state) + (position + 1) * 0x9e3779b97f4a7c15ULL);
  }

  // An independent key for one purpose, such as an epoch or a tensor.
  WEFT_SCALAR RandomKey with(uint64_t number) const { return {bits(number)}; }
  RandomKey with(std::string_view name) const {
    RandomKey key = *this;
    for (const char letter : name) key = key.with(static_cast<unsigned char>(letter));
    return key;
  }

  // In [0, 1).
  WEFT_SCALAR float uniform(uint64_t position) const { return unit(bits(position) >> 40); }

  // Standard normal, by Box and Muller's transform.
  WEFT_SCALAR float normal(uint64_t position) const {
    const uint64_t both = bits(position);
    const float radius = sqrtf(-2.0F * logf(1.0F - unit(both >> 40)));
    return radius * cosf(6.28318530718F * unit(both & 0xffffffU));
  }

 private:
  static WEFT_SCALAR float unit(uint64_t bits24) { return static_cast<float>(bits24) * 0x1p-24F; }
};

}  // namespace weft
