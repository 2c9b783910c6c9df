#include <fmt/format.h>

#include "core/error.h"
#include "importing/import.h"

namespace weft::importing {
namespace {

// Its entry in dataset_info.json, with scalars as texts.
Json described(const Path& folder, const std::string& name) {
  const Path file = folder / "dataset_info.json";
  if (!exists(file))
    refuse("there is no {}. Run this in LLaMA-Factory's folder, or set `dataset_dir`.",
           file.string());
  Json entry = read_json_object(file).value(name, Json());
  if (!entry.is_object())
    refuse("`dataset` names {}, and {} doesn't describe it. Add it there.", name, file.string());
  for (Json& value : entry) {
    if (value.is_boolean() || value.is_number()) value = value.dump();
  }
  return entry;
}

SourceText source_of(Keys& entry, const Path& folder, bool is_pretraining) {
  SourceText source;
  if (entry.has("hf_hub_url")) {
    const std::string name = entry.text("hf_hub_url"), subset = entry.text("subset");
    source.set_hub_name(name, subset, entry.text("split", "train"));
  } else {
    source.place = folder / entry.text("file_name");
  }
  Keys columns = entry.nested("columns");
  source.set_column(is_pretraining ? "text" : "instruction", columns.text("prompt"));
  source.set_column("input", columns.text("query"));
  source.set_column("completion", columns.text("response"));
  source.set_column("label", columns.text("kto_tag"));
  for (const char* field : {"messages", "history", "system", "tools", "chosen", "rejected"})
    source.set_column(field, columns.text(field));
  columns.require_off({"images", "videos", "audios"}, "weft trains on text alone");
  columns.finish();
  Keys tags = entry.nested("tags");
  tags.require_one_of("role_tag", {"from", "role"});
  tags.require_one_of("content_tag", {"value", "content"});
  tags.require_one_of("user_tag", {"human", "user"});
  tags.require_one_of("assistant_tag", {"gpt", "assistant"});
  tags.require_one_of("system_tag", {"system"});
  tags.require_one_of("observation_tag", {"observation", "tool"});
  tags.require_one_of("function_tag", {"function_call"});
  tags.finish();
  entry.ignore({"formatting", "ranking", "ms_hub_url", "om_hub_url"});
  entry.finish();
  return source;
}

void take_described_datasets(Keys& keys, bool is_pretraining) {
  const Path folder = keys.text("dataset_dir", "data");
  const std::string most = keys.text("max_samples");
  const Words weights = keys.words("interleave_probs");
  if (keys.text("mix_strategy", "concat") != "concat")
    keys.differs("mix_strategy", "an epoch has as many rows as the datasets together");
  for (const auto& [key, option] : {std::pair("dataset", "data"), {"eval_dataset", "eval_data"}}) {
    const Words names = keys.words(key);
    for (size_t i = 0; i < names.size(); ++i) {
      Keys entry = keys.other(described(folder, names[i]), fmt::format("{}[{}]", key, names[i]));
      SourceText source = source_of(entry, folder, is_pretraining);
      if (!most.empty()) source.settings.push_back("first=" + most);
      if (weights.size() == names.size()) source.settings.push_back("weight=" + weights[i]);
      if (!source.settings.empty()) source.settings.push_back("name=" + names[i]);
      keys.append(option, {source.text()});
    }
  }
  take_held_out(keys, "val_size");
}

void take_method(Keys& keys) {
  const std::string method = keys.text("finetuning_type", "lora");
  if (method != "lora" && method != "full")
    keys.cannot("finetuning_type", "weft has lora and full");
  keys.choose("quantization_bit", "quantize", {{"4", "nf4"}});
  keys.require_one_of("quantization_method", {"bnb", "bitsandbytes"});
  keys.require_one_of("quantization_type", {"nf4"});
  if (!keys.flag("double_quantization", true))
    keys.differs("double_quantization", "weft always has it");
  // An earlier adapter brings its own settings, and names its base.
  if (method != "lora" || keys.has("adapter_name_or_path")) {
    keys.copy("adapter_name_or_path", "model");
    return keys.ignore({"lora_*"});
  }
  const double rank = keys.number("lora_rank").value_or(8);
  const double alpha = keys.number("lora_alpha").value_or(2 * rank);
  set_lora(keys, rank, alpha, keys.flag("use_rslora"));
  keys.copy("lora_dropout", "lora_dropout");
  if (keys.flag("use_dora")) keys.set("dora", "true");
  take_lora_targets(keys, "lora_target");
  keys.append("modules_to_save", keys.words("additional_target"));
}

}  // namespace

void from_llama_factory(Keys& keys) {
  take_model(keys, "model_name_or_path", "model_revision");
  const std::string stage = keys.text("stage", "sft");
  if (stage == "dpo") {
    keys.choose("pref_loss", "objective",
                {{"sigmoid", "dpo"}, {"orpo", "orpo"}, {"simpo", "simpo"}}, "sigmoid");
  } else if (stage == "pt" || stage == "sft" || stage == "kto") {
    keys.set("objective", stage == "pt" ? "pretrain" : stage);
  } else {
    keys.cannot("stage", "weft has pt, sft, dpo and kto");
  }
  if (stage == "dpo" || stage == "kto") keys.copy("pref_beta", "dpo_beta", "0.1");
  keys.copy("simpo_gamma", "simpo_gamma");
  keys.copy("kto_chosen_weight", "desirable_weight");
  keys.copy("kto_rejected_weight", "undesirable_weight");

  take_described_datasets(keys, stage == "pt");
  if (const std::string name = keys.text("template"); !name.empty()) {
    keys.differs("template", "weft takes the model's own, or a file under `chat_template`");
    if (!keys.flag("enable_thinking", true) || name.ends_with("_nothink"))
      keys.append("template_arg", {"enable_thinking=false"});
  }
  keys.copy("cutoff_len", "seq", "2048");
  const bool is_neat = keys.flag("neat_packing");
  if (!keys.flag("packing", stage == "pt") && !is_neat) keys.set("no_pack", "true");
  if (keys.flag("disable_shuffling")) keys.set("no_shuffle", "true");
  take_sizes(keys, "per_device_train_batch_size", "8", "num_train_epochs", "3");
  keys.copy("learning_rate", "lr", "5e-5");
  take_optimizer(keys, "optim");
  if (keys.flag("use_muon")) keys.set("optimizer", "muon");
  take_schedule(keys, "lr_scheduler_type", "linear");
  take_method(keys);
  take_layout(keys, {{"tensor_model_parallel_size", "tp"},
                     {"pipeline_model_parallel_size", "pp"},
                     {"expert_model_parallel_size", "ep"}});
  keys.copy("early_stopping_steps", "patience");

  keys.ignore({"preprocessing_*", "overwrite_cache", "tokenized_path", "cache_dir", "plot_loss",
               "disable_gradient_checkpointing", "use_v1_kernels", "use_kt", "use_unsloth*",
               "*_max_pixels", "eval_on_each_dataset", "*_fusion", "overlap_*", "moe_*",
               "use_distributed_optimizer", "sequence_parallel", "recompute_*"});
  keys.require_one_of("freeze_vision_tower", {"true"});
  keys.require_one_of("freeze_multi_modal_projector", {"true"});
  keys.require_off({"train_on_prompt", "mask_history"},
                   "weft learns every reply, and nothing else");
  keys.differ_if_given({"streaming"}, "weft reads all the data first");
  keys.require_off({"use_galore", "use_apollo", "use_badam", "use_adam_mini", "use_llama_pro",
                    "use_*_loss", "pissa_*", "loraplus_*", "pref_ftx", "dpo_label_smoothing",
                    "freeze_language_model", "create_new_adapter"});
}

}  // namespace weft::importing
