#pragma once

#include <cmath>
#include <span>
#include <string_view>

#include "core/error.h"

namespace weft {

constexpr float kLargestHalf = 65504;

// Refuses a weight that a low-precision format would turn into infinity.
inline void require_within(float limit, std::span<const float> values, std::string_view name) {
  for (const float value : values) {
    if (std::abs(value) <= limit) continue;
    refuse("`{}` has the value {}, which this --precision can't hold. {}", name, value,
           std::isfinite(value) ? "Use bf16." : "Check the model's weights.");
  }
}

}  // namespace weft
