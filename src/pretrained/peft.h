#pragma once

// The settings of an adapter in PEFT's format.

#include "pretrained/peft_weights.h"
#include "pretrained/quantize_option.h"

namespace weft {

constexpr char kAdapterConfigFile[] = "adapter_config.json";

// Weft's own addition: the base that the adapter was trained on.
constexpr char kKnownBaseFile[] = "adapter_base.json";

// These three read an adapter_config.json. The first refuses a kind that weft lacks.
void require_known_kind(const Settings& json);
std::string base_of(const Settings& json);  // A folder, or a hub name with an optional @revision.
// `contents` say what is adapted, however the configuration chose it. The adapter may change its
// base's vocabulary, and untie its head.
Lora read_lora(const Settings& json, const AdapterContents& contents, ModelConfig& base);

// For Lora::targets. `parameters` are the configuration's target_parameters.
std::vector<std::string> adapted_modules(const AdapterContents& contents, const ModelConfig& base,
                                         const std::vector<std::string>& parameters = {});

// It has the base's `config`, and the checksum of its `weights`. PEFT's own adapters have none.
std::optional<Settings> read_known_base(const Path& folder);
Quantize rounding_of_base(const Settings& known_base);
void write_known_base(const Path& folder, const Settings& config, const std::string& checksum,
                      Quantize quantize);

void write_adapter_config(const Path& folder, const std::string& base, const Lora& lora,
                          const ModelConfig& config);

}  // namespace weft
