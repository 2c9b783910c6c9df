#pragma once

#include "model/config_readers.h"

namespace weft {

// What all Gemmas have in common. Reads the frame into `config`, and returns a block that has no
// positions and no window yet.
SandwichBlock read_gemma_block(const Settings& json, int64_t max_positions, float weight_offset,
                               ModelConfig& config);

}  // namespace weft
