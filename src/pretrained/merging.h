#pragma once

// Arithmetic on the host between a model's weights and its adapter's.

#include "model/config.h"
#include "model/lora.h"

namespace weft {

// The base's weights, each with its adapter's product added or its trained rows in place. `source`
// has saved weights in their places already. It and `lora` must outlive the result.
RegionSource merge_adapter(const RegionSource& source, const ModelConfig& config, const Lora& lora);

// Adds the magnitudes of a new DoRA adapter, with which it changes nothing: the rows' norms.
void start_magnitudes(RegionSource& source, const ModelConfig& config, const Lora& lora);

}  // namespace weft
