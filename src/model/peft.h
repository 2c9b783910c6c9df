#pragma once

// Adapters in PEFT's format.

#include "core/files.h"
#include "model/config.h"
#include "model/lora.h"
#include "parallel/parameter.h"

namespace weft {

constexpr char kAdapterConfigFile[] = "adapter_config.json";
constexpr char kAdapterWeightsFile[] = "adapter_model.safetensors";

struct AdapterConfig {
  std::string base;  // A folder, or a hub name with an optional @revision.
  Lora lora;
};

AdapterConfig read_adapter_config(const Path& folder);
void write_adapter_config(const Path& folder, const std::string& base, const Lora& lora,
                          const std::vector<Weight>& factors, const ModelConfig& config);

// The base's `weights`, each with its adapter's product added. `source` must outlive the result.
RegionSource merge_adapter(const RegionSource& source, const std::vector<Weight>& weights,
                           const Lora& lora);

}  // namespace weft
