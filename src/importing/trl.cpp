#include <fmt/format.h>

#include <cmath>

#include "importing/import.h"

namespace weft::importing {
namespace {

void add_hub_source(Keys& keys, const std::string& option, const std::string& name,
                    const std::string& config, const std::string& split_key,
                    const std::string& split) {
  SourceText source;
  const size_t slice = std::min(split.find('['), split.size());
  if (!source.take_slice(split.substr(slice)))
    keys.cannot(split_key, "weft takes a whole split, or its first records");
  source.set_hub_name(name, config, split.substr(0, slice));
  if (std::error_code unreadable; std::filesystem::exists(name, unreadable)) source.place = name;
  keys.append(option, {source.text()});
}

void take_trl_datasets(Keys& keys) {
  const std::string name = keys.text("dataset_name"), config = keys.text("dataset_config");
  const std::string train = keys.text("dataset_train_split", "train");
  const std::string test = keys.text("dataset_test_split", "test");
  const bool validates = keys.text("eval_strategy", "no") != "no";
  if (!name.empty()) add_hub_source(keys, "data", name, config, "dataset_train_split", train);
  if (!name.empty() && validates)
    add_hub_source(keys, "eval_data", name, config, "dataset_test_split", test);
  int index = 0;
  for (const Json& given : keys.take("datasets")) {
    Keys entry = keys.other(given, fmt::format("datasets[{}]", index++));
    const std::string path = entry.text("path"), own = entry.text("name");
    add_hub_source(entry, "data", path, own, "split", entry.text("split", "train"));
    entry.ignore({"columns"});
    entry.finish();
  }
  take_held_out(keys, "test_split_size");
  if (const std::string column = keys.text("dataset_text_field", "text"); column != "text")
    keys.append("columns", {"text=" + column});
  keys.differ_if_given({"*streaming"}, "weft reads all the data first");
}

void take_peft(Keys& keys) {
  if (!keys.flag("use_peft")) return keys.ignore({"lora_*", "use_rslora", "use_dora"});
  const double rank = keys.number("lora_r").value_or(16),
               alpha = keys.number("lora_alpha").value_or(32);
  set_lora(keys, rank, alpha, keys.flag("use_rslora"));
  if (keys.flag("use_dora")) keys.set("dora", "true");
  keys.copy("lora_dropout", "lora_dropout", "0.05");
  if (!keys.has("lora_target_modules"))
    keys.differs("lora_target_modules",
                 "it is q_proj and v_proj, as PEFT has it for most families");
  take_lora_targets(keys, "lora_target_modules", {"q_proj", "v_proj"});
  take_lora_targets(keys, "lora_target_parameters");
  keys.append("modules_to_save", keys.words("lora_modules_to_save"));
  keys.require_one_of("lora_task_type", {"CAUSAL_LM"});
}

// Its batch counts completions, and weft's step counts prompts.
void take_grpo_job(Keys& keys) {
  keys.set("objective", "grpo");
  const double generations = keys.number("num_generations").value_or(8);
  const double batch = keys.number("per_device_train_batch_size").value_or(8);
  const double accum = keys.number("gradient_accumulation_steps").value_or(1);
  keys.set("generations", generations);
  keys.set("prompts", std::ceil(batch * accum / generations));
  keys.differs("per_device_train_batch_size",
               "`prompts` is for one device; multiply it by the ranks");
  keys.copy("learning_rate", "lr", "1e-6");
  take_length(keys, "num_train_epochs", "3");
  take_grpo_keys(keys);
}

// The file doesn't say which of TRL's commands it is for, so the data's columns decide.
void take_offline_job(Keys& keys) {
  keys.copy("max_length", "seq", "1024");
  if (!keys.flag("packing")) keys.set("no_pack", "true");
  take_sizes(keys, "per_device_train_batch_size", "8", "num_train_epochs", "3");
  if (!keys.has("learning_rate"))
    keys.differs("learning_rate", "there is none, so weft takes its own default for the objective");
  if (!keys.flag("assistant_only_loss") && !keys.has("beta"))
    keys.differs("assistant_only_loss",
                 "of a conversation, weft learns only the assistant's turns");
  keys.copy("beta", "dpo_beta");
  keys.copy("desirable_weight", "desirable_weight");
  keys.copy("undesirable_weight", "undesirable_weight");
  keys.require_one_of("loss_type", {"nll", "chunked_nll", "sigmoid", "kto"});
  keys.require_one_of("completion_only_loss", {"true"});
  keys.require_one_of("truncation_mode", {"keep_start"});
  keys.require_one_of("packing_strategy", {"bfd"});
}

}  // namespace

void take_template_arguments(Keys& keys) {
  for (const Json arguments = keys.take("chat_template_kwargs");
       const auto& [name, value] : arguments.items()) {
    const bool is_json = value.is_string() && Json::accept(value.get<std::string>());
    keys.append("template_arg",
                {name + "=" + (is_json ? value.get<std::string>() : to_json_line(value))});
  }
}

void take_grpo_keys(Keys& keys) {
  for (const auto& [key, option] : std::map<std::string, std::string>{
           {"num_generations", "generations"},
           {"max_completion_length", "max_tokens"},
           {"temperature", "temperature"},
           {"beta", "kl_beta"},
           {"num_iterations", "iterations"},
           {"epsilon", "epsilon"},
           {"epsilon_high", "epsilon_high"},
           {"importance_sampling_level", "importance_sampling_level"},
           {"mask_truncated_completions", "mask_truncated"}})
    keys.copy(key, option);
  std::map<std::string, std::string> losses;
  for (const char* name : {"dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo", "luspo"})
    losses[name] = name;
  keys.choose("loss_type", "loss_type", losses);
  keys.choose("scale_rewards", "scale_rewards",
              {{"group", "group"},
               {"true", "group"},
               {"batch", "batch"},
               {"none", "none"},
               {"false", "none"}});
  keys.require_one_of("top_p", {"1"});
  keys.require_off({"top_k", "min_p"}, "weft samples rollouts from the whole distribution");
  take_template_arguments(keys);
  keys.require_off({"reward_funcs", "reward_weights"},
                   "give the functions to weft.train(reward=...), or name a --reward");
  keys.ignore({"use_vllm", "vllm_*", "log_completions", "num_completions_to_print"});
}

void from_trl(Keys& keys) {
  take_model(keys, "model_name_or_path", "model_revision");
  keys.copy("output_dir", "out", "trainer_output");
  keys.copy("chat_template_path", "chat_template");
  take_trl_datasets(keys);
  const bool is_grpo = keys.has("reward_funcs") || keys.has("num_generations") ||
                       keys.has("max_completion_length") || keys.has("reward_model_name_or_path");
  is_grpo ? take_grpo_job(keys) : take_offline_job(keys);
  take_optimizer(keys, "optim");
  take_schedule(keys, "lr_scheduler_type", "linear");
  take_peft(keys);
  take_layout(keys);
  keys.require_one_of("bnb_4bit_quant_type", {"nf4"});
  keys.differ_if_given({"eos_token"}, "weft takes it from the tokenizer and its template");
  keys.require_off({"sync_ref_model", "use_weighting"});
  keys.ignore({"dtype", "torch_dtype", "padding_free", "pad_*", "eval_packing", "shuffle_dataset",
               "precompute_ref_*", "use_bnb_nested_quant", "bnb_4bit_quant_storage"});
}

}  // namespace weft::importing
