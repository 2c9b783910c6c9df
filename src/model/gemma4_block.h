#pragma once

#include "model/blocks.h"

namespace weft {

// Attention with a gainless norm on v, whose k and v may be made in an earlier layer.
struct Gemma4Attention : AttentionSpec {
  bool values_are_keys = false;  // v is made from k's projection.
  // If not empty, the name under which k and v pass to later layers, or come from an earlier one.
  std::string shared;
  bool borrows = false;

  Layer build(const Builder& builder) const;
  bool operator==(const Gemma4Attention&) const = default;
};

// A second embedding, of which each layer gets `width` columns as a side value.
struct PerLayerInputs {
  int64_t layers = 0, width = 0;
  float eps = 0;

  SideValue of_layer(int64_t layer) const;
  Layer build(const Builder& builder) const;
  bool operator==(const PerLayerInputs&) const = default;
};

struct Gemma4Block {
  NormSpec norm;
  Gemma4Attention attention;
  MlpSpec mlp;
  std::optional<ExpertsSpec> experts;  // Beside `mlp`.
  std::optional<SideValue> own_input;  // From PerLayerInputs.

  Layer build(const Builder& builder) const;
  bool operator==(const Gemma4Block&) const = default;
};

}  // namespace weft
