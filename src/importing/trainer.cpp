// What the three trainers have in common, most of it from Transformers' TrainingArguments.

#include <fmt/format.h>

#include <cmath>
#include <ranges>

#include "importing/import.h"

namespace weft::importing {
namespace {

void take_precision(Keys& keys) {
  for (const char* key : {"bf16", "pure_bf16", "bfloat16"}) {
    const std::string value = keys.text(key);
    if (value == "true" || value == "True") keys.set("precision", "bf16");
  }
  keys.differ_if_given({"fp16", "float16"}, "weft has no fp16, and takes bf16 where that is fast");
  if (keys.flag("fp8")) keys.set("precision", "fp8");
  if (keys.flag("load_in_4bit")) keys.set("quantize", "nf4");
  if (keys.flag("load_in_8bit")) {
    keys.set("quantize", "fp8");
    keys.differs("load_in_8bit", "frozen weights are held in fp8, and not in int8");
  }
}

// Transformers takes a number below 1 as a share of the run.
void take_interval(Keys& keys, const std::string& key, const std::string& option) {
  const std::optional<double> steps = keys.number(key);
  if (steps >= 1) keys.set(option, *steps);
  if (steps && *steps < 1) keys.differs(key, "weft counts it in steps, and takes its own default");
}

}  // namespace

void take_sizes(Keys& keys, const std::string& batch_key, const std::string& default_batch,
                const std::string& epochs_key, const std::string& default_epochs) {
  keys.copy(batch_key, "batch", default_batch);
  keys.copy("gradient_accumulation_steps", "accum", "1");
  take_length(keys, epochs_key, default_epochs);
}

void take_model(Keys& keys, const std::string& key, const std::string& revision_key) {
  const std::string model = keys.text(key), revision = keys.text(revision_key);
  keys.set("model", revision.empty() ? model : model + "@" + revision);
}

void take_held_out(Keys& keys, const std::string& key) {
  const double share = keys.number(key).value_or(0);
  if (share >= 1) return keys.cannot(key, "weft takes a share of the data, and not a count");
  if (share > 0) keys.set("eval_split", share);
}

void take_length(Keys& keys, const std::string& epochs_key, const std::string& default_epochs) {
  if (const double steps = keys.number("max_steps").value_or(0); steps > 0) {
    keys.set("steps", steps);
    keys.ignore({epochs_key});
  } else {
    keys.copy(epochs_key, "epochs", default_epochs);
  }
}

void take_optimizer(Keys& keys, const std::string& key) {
  std::map<std::string, std::string> optimizers = {{"muon", "muon"}};
  for (const char* name : {"adamw_torch", "adamw_torch_fused", "paged_adamw_32bit"})
    optimizers[name] = "adamw";
  for (const char* name : {"adamw_8bit", "adamw_bnb_8bit", "adamw_torch_8bit", "paged_adamw_8bit"})
    optimizers[name] = "adamw8";
  keys.choose(key, "optimizer", optimizers);
}

void take_schedule(Keys& keys, const std::string& key, const std::string& otherwise) {
  const std::string schedule = keys.text(key, otherwise);
  if (schedule == "constant" || schedule == "constant_with_warmup") {
    keys.set("schedule", "constant");
  } else if (schedule == "linear" || schedule == "cosine") {
    keys.set("schedule", schedule);
  } else {
    keys.cannot(key, "weft has constant, linear and cosine, and its own wsd");
  }
  const double steps = keys.number("warmup_steps").value_or(0);
  const double share = keys.number("warmup_ratio").value_or(0);
  keys.set("warmup", schedule == "constant" ? 0 : steps > 0 ? steps : share);
}

void set_lora(Keys& keys, double rank, double alpha, bool is_rank_stabilized) {
  keys.set("lora", rank);
  keys.set("lora_alpha", is_rank_stabilized ? alpha * std::sqrt(rank) : alpha);
}

void take_lora_targets(Keys& keys, const std::string& key, const Words& otherwise) {
  Words targets = keys.has(key) ? keys.words(key) : otherwise;
  std::ranges::replace(targets, std::string("all-linear"), std::string("all"));
  const auto is_pattern = [](const std::string& target) {
    return target.find_first_of("*+[(|\\") != std::string::npos;
  };
  // Many configs say "every layer of the text model" so:
  // ...layers.[\d]+.(mlp|self_attn).(up|q)_proj
  const std::string pattern = targets.size() == 1 ? targets[0] : "";
  if (pattern.find(R"(layers.[\d]+.)") != std::string::npos && pattern.ends_with(")_proj")) {
    const size_t open = pattern.rfind('(') + 1;
    const std::string names = pattern.substr(open, pattern.rfind(')') - open);
    targets.clear();
    for (const auto& name : std::views::split(names, '|'))
      targets.push_back(std::string(name.begin(), name.end()) + "_proj");
    keys.differs(key, "every module of the text model that has one of these names is adapted");
  }
  if (std::ranges::any_of(targets, is_pattern))
    return keys.cannot(key, "weft takes a list of modules' names, and not a regular expression");
  keys.append("lora_targets", targets);
}

void take_layout(Keys& keys, const std::map<std::string, std::string>& axes) {
  Words layout;
  for (const auto& [key, axis] : axes) {
    const double size = keys.number(key).value_or(1);
    if (size <= 1) continue;
    layout.push_back(fmt::format("{}={}", axis, size));
    keys.differs(key, "it is in `layout`, and needs --ranks");
  }
  // Only the name of DeepSpeed's file is known here, and by custom it has the stage.
  const std::string deepspeed = keys.has("deepspeed") ? keys.take("deepspeed").dump() : "";
  char stage = keys.has("fsdp") || keys.has("fsdp_config") || !deepspeed.empty() ? '3' : '0';
  for (const char digit : {'0', '1', '2'}) {
    for (const std::string mark : {"zero", "_z"}) {
      if (deepspeed.find(mark + digit) != std::string::npos) stage = digit;
    }
  }
  const std::string how = fmt::format("the job has zero={} in `layout`, and needs --ranks", stage);
  if (!deepspeed.empty()) keys.differs("deepspeed", how);
  keys.differ_if_given({"fsdp*", "dp_shard_size", "dp_replicate_size"}, how);
  if (stage != '0') layout.push_back(fmt::format("zero={}", stage));
  if (!layout.empty()) keys.set("layout", fmt::format("{}", fmt::join(layout, ",")));
}

void take_trainer_keys(Keys& keys) {
  for (const auto& [key, option] :
       std::map<std::string, std::string>{{"output_dir", "out"},
                                          {"learning_rate", "lr"},
                                          {"weight_decay", "weight_decay"},
                                          {"adam_beta1", "beta1"},
                                          {"adam_beta2", "beta2"},
                                          {"adam_epsilon", "eps"},
                                          {"max_grad_norm", "clip"},
                                          {"seed", "seed"},
                                          {"save_total_limit", "keep"}})
    keys.copy(key, option);
  take_precision(keys);
  take_interval(keys, "save_steps", "save_every");
  take_interval(keys, "eval_steps", "eval_every");
  if (keys.flag("load_best_model_at_end")) keys.set("keep_best", "true");
  keys.require_one_of("metric_for_best_model", {"eval_loss", "loss"});
  keys.require_one_of("do_train", {"true"});

  for (const std::string& tracker : keys.words("report_to")) {
    if (tracker == "tensorboard") keys.set("tensorboard", "true");
    if (tracker != "tensorboard" && tracker != "none")
      keys.differs("report_to", "metrics reach " + tracker + " through a callback of weft.train()");
  }
  keys.differ_if_given(
      {"wandb_*", "use_wandb", "mlflow_*", "use_mlflow", "swanlab_*", "use_swanlab", "trackio_*"},
      "metrics reach trackers through a callback of weft.train()");
  keys.differ_if_given({"overwrite_output_dir"}, "weft replaces a model only under --overwrite");
  keys.differ_if_given({"push_to_hub", "hub_*"}, "weft uploads nothing; use `hf upload`");
  keys.differ_if_given({"save_strategy", "eval_strategy", "evaluation_strategy", "*s_per_epoch"},
                       "weft saves and validates by steps: see save_every and eval_every");
  keys.require_off({"resume_from_checkpoint"}, "weft resumes only its own runs, under --resume");
  keys.require_off({"greater_is_better", "label_smoothing*", "neftune_noise_alpha", "do_predict"});
  // Weft has its own kernels, loader and log, and chooses what to recompute or offload.
  keys.ignore({"attn_implementation",
               "flash_att*",
               "*liger*",
               "torch_compile*",
               "tf32",
               "fp8_*",
               "gradient_checkpointing*",
               "activation_offloading",
               "dataloader_*",
               "ddp*",
               "logging_*",
               "log_level",
               "run_name",
               "trust_remote_code",
               "remove_unused_columns",
               "per_device_eval_batch_size",
               "eval_on_start",
               "do_eval",
               "save_only_model",
               "save_safetensors",
               "dataset_num_proc",
               "group_by_length",
               "low_cpu_mem_usage",
               "local_rank",
               "debug",
               "disable_tqdm",
               "accelerator_config",
               "use_ray",
               "ray_*"});
}

}  // namespace weft::importing
