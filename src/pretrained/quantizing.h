#pragma once

// Rounding a model's frozen weights to NF4 as they are read.

#include "model/config.h"
#include "model/lora.h"

namespace weft {

// `source`, with the matrices of the blocks' linear layers and experts in NF4, but for those that
// `lora` trains. One matrix at a time is quantized, when it is read.
RegionSource in_nf4(const RegionSource& source, const ModelConfig& config, const Lora& lora);

}  // namespace weft
