#pragma once

// Adapters in PEFT's format.

#include <set>

#include "core/files.h"
#include "model/config.h"
#include "model/lora.h"
#include "weights/parameter.h"

namespace weft {

constexpr char kAdapterConfigFile[] = "adapter_config.json";
constexpr char kAdapterWeightsFile[] = "adapter_model.safetensors";

// Weft's own addition: the base that the adapter was trained on.
constexpr char kKnownBaseFile[] = "adapter_base.json";

// These three read an adapter_config.json. `names` are those of the adapter's weights, which say
// what is adapted however the configuration chose it.
Lora read_lora(const Settings& json, const std::vector<std::string>& names);
void read_trained_tokens(const Settings& json, const ModelConfig& base, Lora& lora);
std::string base_of(const Settings& json);  // A folder, or a hub name with an optional @revision.

std::vector<std::string> adapted_modules(const std::vector<std::string>& names);
// The last parts of the names of all the modules that could be adapted, such as q_proj.
std::set<std::string> adaptable_names(const ModelConfig& config);

// It has the base's `config`, and the checksum of its `weights`. PEFT's own adapters have none.
std::optional<Settings> read_known_base(const Path& folder);
void write_known_base(const Path& folder, const Settings& config, const std::string& checksum);

void write_adapter_config(const Path& folder, const std::string& base, const Lora& lora,
                          const std::vector<Weight>& factors, const ModelConfig& config);

// The base's weights, each with its adapter's product added or its trained rows in place. `source`
// and `lora` must outlive the result.
RegionSource merge_adapter(const RegionSource& source, const ModelConfig& config, const Lora& lora);

}  // namespace weft
