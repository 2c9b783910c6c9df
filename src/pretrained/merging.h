#pragma once

// Arithmetic on the host between a model's weights and its adapter's.

#include "model/config.h"
#include "model/lora.h"

namespace weft {

// Where a weight's adapter is among its target's factors.
struct AdapterPlace {
  std::shared_ptr<const LoraTarget> target;
  int64_t expert = 0, first_output = 0;

  Region a(const Lora& lora) const;
  Region b(const Lora& lora, int64_t outputs) const;
};
std::map<std::string, AdapterPlace> places_by_weight(const ModelConfig& config, const Lora& lora);

// The base's weights, each with its adapter's product added or its trained rows in place. `source`
// has saved weights in their places already. It and `lora` must outlive the result.
RegionSource merge_adapter(const RegionSource& source, const ModelConfig& config, const Lora& lora);

// Adds the magnitudes of a new DoRA adapter, with which it changes nothing: the rows' norms.
void start_magnitudes(RegionSource& source, const ModelConfig& config, const Lora& lora);

}  // namespace weft
