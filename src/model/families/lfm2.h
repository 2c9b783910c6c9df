#pragma once

#include "model/layer_spec.h"

namespace weft {

// out_proj(c * conv(b * h)), where in_proj gives b, c and h. The ranks divide the channels.
struct GatedConvolution {
  int64_t taps = 0;
  bool bias = false;

  Layer build(const Builder& builder) const;
  bool operator==(const GatedConvolution&) const = default;
};

}  // namespace weft
