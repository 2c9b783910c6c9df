#pragma once

// Which of a model's modules an adapter covers, and what PEFT calls them.

#include "model/config.h"
#include "model/lora.h"

namespace weft {

// All that could take an adapter, and all that have one.
std::vector<LoraTarget> lora_targets(const ModelConfig& config);
std::vector<LoraTarget> adapted_targets(const ModelConfig& config, const Lora& lora);

// A module's or a weight's name in Transformers' class, which PEFT goes by.
std::string class_name(const ModelConfig& config, const std::string& name);
// The inverse, also for the last parts of a name, and for an adapter of the same language model in
// another class: with a multimodal wrapper, or without.
std::string own_name(const ModelConfig& config, const std::string& name);

// Whether PEFT reaches it through target_parameters, and so allows it neither DoRA nor dropout.
bool is_peft_parameter(const ModelConfig& config, const LoraTarget& target);
bool has_peft_parameters(const ModelConfig& config, const Lora& lora);

// For Lora::saved_weights: all the weights inside the modules that `module` names.
std::set<std::string> weights_under(const ModelConfig& config, const std::string& module);
// Why those of `lora` can't all be trained beside an adapter, or "" if they can.
std::string why_not_saved(const ModelConfig& config, const Lora& lora);

}  // namespace weft
