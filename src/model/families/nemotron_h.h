#pragma once

#include <variant>

#include "model/blocks.h"
#include "model/layers/mamba2.h"

namespace weft {

// One norm and one sublayer, inside a residual connection.
struct NemotronBlock {
  NormSpec norm;
  std::variant<Mamba2, AttentionSpec, MlpSpec, ExpertsSpec> mixer;

  Layer build(const Builder& builder) const;
  bool operator==(const NemotronBlock&) const = default;
};

}  // namespace weft
