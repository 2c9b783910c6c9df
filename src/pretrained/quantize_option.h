#pragma once

#include <cstdint>

namespace weft {

// What a model's frozen matrices are rounded to as they load.
enum class Quantize : uint8_t { kNone, kNf4, kFp8 };

// As --quantize takes it.
constexpr const char* name_of(Quantize quantize) {
  constexpr const char* kNames[] = {"none", "nf4", "fp8"};
  return kNames[static_cast<int>(quantize)];
}

}  // namespace weft
