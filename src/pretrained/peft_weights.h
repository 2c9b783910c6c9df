#pragma once

// The tensors of an adapter_model.safetensors. Most are weights as Lora names them. The others:
//
// - Saved weights have the adapter's prefix before their names, and a tied table is there twice.
// - PEFT wraps a layer's experts once for each projection, with down_proj outermost. So the keys
//   say only `experts.base_layer` and `experts`. B is [outputs, rank, experts].
// - Under Transformers 4, each expert's modules had adapters of their own.

#include "model/config.h"
#include "model/lora.h"
#include "pretrained/plain_tensors.h"

namespace weft {

constexpr char kAdapterWeightsFile[] = "adapter_model.safetensors";

// The names of an adapter's tensors, in weft's spelling, and how many rows each has.
using AdapterContents = std::map<std::string, int64_t>;
AdapterContents contents_of(const Path& folder, const ModelConfig& config);
AdapterContents contents_of(const RegionSource& checkpoint);

// Refuses a tensor that is missing, has another shape, or is none of `lora`'s.
RegionSource read_adapter_weights(const Path& folder, const ModelConfig& config, const Lora& lora);
void write_adapter_weights(const Path& folder, const ModelConfig& config, const Lora& lora,
                           const RegionSource& source);

}  // namespace weft
