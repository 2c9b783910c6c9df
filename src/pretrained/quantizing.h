#pragma once

// Rounding a model's frozen weights as they are read.

#include "model/config.h"
#include "model/lora.h"
#include "pretrained/quantize_option.h"

namespace weft {

Packing packing_for(Quantize quantize);

// The matrices of the blocks' linear layers and experts.
std::vector<Weight> packable_weights(const ModelConfig& config);

// `source`, with those rounded, but for any that `lora` trains. One matrix at a time is quantized,
// when it is read.
RegionSource quantized(const RegionSource& source, Quantize how, const ModelConfig& config,
                       const Lora& lora);

}  // namespace weft
