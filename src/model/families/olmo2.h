#pragma once

#include "model/config_readers.h"

namespace weft {

// Its norms are on the sublayers' outputs alone, and on the whole of q and of k.
struct OlmoBlock {
  NormSpec norm;
  AttentionSpec attention;
  MlpSpec mlp;

  Layer build(const Builder& builder) const;
  bool operator==(const OlmoBlock&) const = default;
};

// Reads the frame into `config`, and returns a block that has no positions yet.
OlmoBlock read_olmo_block(const Settings& json, ModelConfig& config);

}  // namespace weft
