#pragma once

#include "model/layer_spec.h"
#include "ops/op.h"

namespace weft {

// Gated DeltaNet (Yang, Kautz and Hatamizadeh, 2024): linear attention whose state decays, and in
// which a new value replaces what its key recalled before.
struct GatedDeltaNet {
  ops::RecurrentHeads heads;
  int64_t taps = 4;
  float eps = 0;
  bool grouped_projections = false;  // Qwen3-Next stores two, in blocks by key head, and not four.

  Layer build(const Builder& builder) const;
  bool operator==(const GatedDeltaNet&) const = default;
};

}  // namespace weft
