#pragma once

#include "importing/translation.h"

namespace weft::importing {

// Reads a YAML config of TRL, Axolotl or LLaMA-Factory, which it tells apart by their keys.
Imported import_config(const Path& file);

// A file for --config, with the remarks as its first comments.
std::string as_yaml(const Imported& imported);

// Each takes the keys that it knows, and sets what its trainer would have by default.
void from_axolotl(Keys& keys);
void from_llama_factory(Keys& keys);
void from_trl(Keys& keys);

// The keys that all three have from Transformers' Trainer.
void take_trainer_keys(Keys& keys);
void take_length(Keys& keys, const std::string& epochs_key, const std::string& default_epochs);
// The size of a step, and that length of the run.
void take_sizes(Keys& keys, const std::string& batch_key, const std::string& default_batch,
                const std::string& epochs_key, const std::string& default_epochs);
void take_optimizer(Keys& keys, const std::string& key);
void take_schedule(Keys& keys, const std::string& key, const std::string& otherwise);
// Under rsLoRA, the same scale comes from a larger alpha.
void set_lora(Keys& keys, double rank, double alpha, bool is_rank_stabilized);
void take_lora_targets(Keys& keys, const std::string& key, const Words& otherwise = {});
void take_grpo_keys(Keys& keys);
void take_template_arguments(Keys& keys);
// A share of the data to validate on.
void take_held_out(Keys& keys, const std::string& key);
// `key` and `revision_key`, as one name.
void take_model(Keys& keys, const std::string& key, const std::string& revision_key);
// DeepSpeed's and FSDP's keys, and sizes such as "tp=2".
void take_layout(Keys& keys, const std::map<std::string, std::string>& axes = {});

}  // namespace weft::importing
