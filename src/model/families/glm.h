#pragma once

#include "model/config_readers.h"

namespace weft {

// Reads the frame into `config`, and returns a block.
StandardBlock read_glm_block(const Settings& json, ModelConfig& config);

}  // namespace weft
