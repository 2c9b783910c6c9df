#pragma once

#include "model/layers/attention.h"

namespace weft {

// Queries grow with their position. The growth is in their table of angles, so it costs nothing.
struct GrowingAttention : AttentionSpec {
  RopeConfig query_rope;

  Layer build(const Builder& builder) const;
  bool operator==(const GrowingAttention&) const = default;
};

}  // namespace weft
