#pragma once

// Checkpoints that Transformers saved in bitsandbytes' four bits, NF4 or FP4.

#include "pretrained/plain_tensors.h"

namespace weft {

// Refuses a quantization_config for eight bits.
Packing bitsandbytes_packing(const Settings& quantization);

// Each tensor that has a quant_state becomes a packed one, and takes the place of its other parts.
void read_bitsandbytes(PlainTensors& tensors, const Settings& quantization);

}  // namespace weft
