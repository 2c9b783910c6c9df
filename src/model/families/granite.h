#pragma once

#include "model/config_readers.h"

namespace weft {

// Reads the frame into `config`, and returns a dense block. Each has two of Granite's multipliers.
StandardBlock read_granite_block(const Settings& json, ModelConfig& config);

}  // namespace weft
