#pragma once

#include "model/config.h"
#include "model/lora.h"
#include "parallel/layout.h"
#include "weights/parameter.h"

namespace weft {

// What a layer needs to declare its parameters.
struct Builder {
  const ModelConfig& config;
  const Lora& lora;
  MeshCoordinate place;
  bool trainable;  // False for evaluation and generation.
  Unit& unit;
  std::string prefix;  // Of the weights' names: "model.layers.3."

  const Parameter* add(Parameter parameter) const {
    parameter.frozen |= !trainable || (lora.rank > 0 && !parameter.is_adapter);
    return unit.add(std::move(parameter));
  }

  // A vector of which every tensor-parallel rank has all.
  const Parameter* add_vector(const std::string& name, int64_t size, float start,
                              Spread spread) const {
    return add({.cols = size,
                .pieces = {{.weight = {prefix + name, 1, size, true}, .rows = 1, .cols = size}},
                .mean = start,
                .spread = spread});
  }
};

}  // namespace weft
