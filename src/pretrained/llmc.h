#pragma once

// llm.c's GPT-2 files: 256 int32 of header, then each kind of tensor for all layers in turn.

#include "model/config.h"
#include "weights/regions.h"

namespace weft {

// The config.json that the header stands for.
Settings read_llmc_config(const Path& file);
RegionSource read_llmc_weights(const Path& file, const ModelConfig& config);

// In fp32 or bf16. Refuses a model that the format can't describe.
void write_llmc_model(const Path& file, const ModelConfig& config, const RegionSource& weights,
                      DType dtype);

}  // namespace weft
