#include <fmt/format.h>

#include "importing/import.h"

namespace weft::importing {
namespace {

void take_format(Keys& entry, SourceText& source) {
  const Json given = entry.take("type");
  const std::string type = given.is_string() ? given.get<std::string>() : "";
  if (type.starts_with("alpaca") || type.starts_with("chatml.") || type.starts_with("llama3.")) {
    entry.differs("type",
                  "records go through the model's chat template, and not " + type + "'s prompt");
  } else if (given.is_structured() || !(type.empty() || type == "completion" ||
                                        type == "pretrain" || type.starts_with("chat_template"))) {
    entry.cannot("type", "weft goes by a record's columns, and has no such format");
  }
  for (const auto& [key, field] : std::map<std::string, std::string>{{"field", "text"},
                                                                     {"text_column", "text"},
                                                                     {"field_messages", "messages"},
                                                                     {"field_chosen", "chosen"},
                                                                     {"field_rejected", "rejected"},
                                                                     {"field_system", "system"},
                                                                     {"field_tools", "tools"}}) {
    if (const std::string column = entry.text(key); column != "conversations")
      source.set_column(field, column);
  }
  Keys names = entry.nested("message_property_mappings");
  names.require_one_of("role", {"role", "from"});
  names.require_one_of("content", {"content", "value"});
  names.finish();
  Keys roles = entry.nested("roles");
  roles.require_one_of("system", {"system"});
  roles.require_one_of("user", {"user", "human"});
  roles.require_one_of("assistant", {"assistant", "gpt"});
  roles.require_one_of("tool", {"tool"});
  roles.finish();
  entry.require_one_of("message_field_role", {"role", "from"});
  entry.require_one_of("message_field_content", {"content", "value"});
  entry.require_one_of("field_thinking", {"thinking", "reasoning", "reasoning_content"});
  entry.require_one_of("roles_to_train", {"assistant", "gpt"});
  entry.require_one_of("train_on_eos", {"turn"});
  entry.require_one_of("chat_template", {"tokenizer_default"});
  entry.require_off({"drop_system_message"});
  entry.ignore({"template_thinking_key", "ds_type", "trust_remote_code"});
}

Words sources_of(Keys& entry) {
  SourceText source;
  const std::string path = entry.text("path"), split = entry.text("split");
  const size_t slice = std::min(split.find('['), split.size());
  if (!source.take_slice(split.substr(slice)) || split.find('+') != std::string::npos)
    entry.cannot("split", "weft takes a whole split, or its first records");
  take_format(entry, source);
  Words files = entry.words("data_files");
  std::error_code unreadable;
  const bool is_hub_name = std::ranges::count(path, '/') == 1 && !path.starts_with('.') &&
                           !path.starts_with('/') && !std::filesystem::exists(path, unreadable) &&
                           !path.ends_with(".jsonl") && !path.ends_with(".json") &&
                           !path.ends_with(".parquet") && !path.ends_with(".csv");
  if (is_hub_name) {
    if (!files.empty()) entry.cannot("data_files", "weft takes a hub dataset's whole split");
    const std::string config = entry.text("name");
    source.set_hub_name(path, config, split.substr(0, slice), entry.text("revision"));
    files = {source.place};
  }
  if (files.empty()) files = {path};
  entry.finish();
  for (std::string& file : files) file = SourceText{file, source.settings}.text();
  return files;
}

void take_datasets(Keys& keys, const std::string& key, const std::string& option) {
  int index = 0;
  for (const Json& given : keys.take(key)) {
    Keys entry = keys.other(given.is_string() ? Json{{"path", given}} : given,
                            fmt::format("{}[{}]", key, index++));
    keys.append(option, sources_of(entry));
  }
}

void take_adapter(Keys& keys) {
  const std::string adapter = keys.text("adapter");
  if (adapter.empty()) return keys.ignore({"lora_*", "peft_*"});
  if (adapter != "lora" && adapter != "qlora") keys.cannot("adapter", "weft has lora and qlora");
  if (adapter == "qlora") keys.set("quantize", "nf4");
  // An earlier adapter brings its own settings, and names its base.
  if (keys.has("lora_model_dir")) {
    keys.copy("lora_model_dir", "model");
    return keys.ignore({"lora_*", "peft_*"});
  }
  const double rank = keys.number("lora_r").value_or(8),
               alpha = keys.number("lora_alpha").value_or(8);
  set_lora(keys, rank, alpha, keys.flag("peft_use_rslora"));
  keys.copy("lora_dropout", "lora_dropout");
  if (keys.flag("peft_use_dora")) keys.set("dora", "true");
  if (keys.flag("lora_target_linear")) keys.append("lora_targets", {"all"});
  take_lora_targets(keys, "lora_target_modules");
  take_lora_targets(keys, "lora_target_parameters");
  keys.append("modules_to_save", keys.words("lora_modules_to_save"));
}

void take_objective(Keys& keys) {
  keys.choose(
      "rl", "objective",
      {{"dpo", "dpo"}, {"kto", "kto"}, {"orpo", "orpo"}, {"simpo", "simpo"}, {"grpo", "grpo"}});
  for (const char* key : {"rl_beta", "dpo_beta", "orpo_alpha"}) keys.copy(key, "dpo_beta");
  keys.copy("simpo_gamma", "simpo_gamma");
  keys.copy("kto_desirable_weight", "desirable_weight");
  keys.copy("kto_undesirable_weight", "undesirable_weight");
  if (!keys.has("trl")) return;
  Keys trl = keys.nested("trl");
  take_grpo_keys(trl);
  trl.finish();
}

void take_tokens(Keys& keys) {
  Keys special = keys.nested("special_tokens");
  special.ignore({"pad_token", "unk_token"});
  special.differ_if_given({"bos_token", "eos_token"},
                          "weft takes it from the tokenizer and its template");
  keys.append("add_tokens", special.words("additional_special_tokens"));
  special.finish();
  const Json tokens = keys.take("tokens");
  if (!std::ranges::all_of(tokens, &Json::is_string) || tokens.is_object()) {
    keys.cannot("tokens", "it should be a list of new tokens");
  } else {
    for (const Json& token : tokens) keys.append("add_tokens", {token.get<std::string>()});
  }
  if (const std::string name = keys.text("chat_template", "tokenizer_default");
      name != "tokenizer_default")
    keys.differs("chat_template", "weft takes the model's own, or a file under `chat_template`");
  take_template_arguments(keys);
}

}  // namespace

void from_axolotl(Keys& keys) {
  take_model(keys, "base_model", "revision_of_model");
  keys.copy("output_dir", "out", "model-out");
  keys.copy("tokenizer_config", "tokenizer");
  if (keys.flag("reinit_weights")) keys.set("from_scratch", "true");
  if (keys.has("pretraining_dataset")) keys.set("objective", "pretrain");
  take_datasets(keys, "datasets", "data");
  take_datasets(keys, "pretraining_dataset", "data");
  take_datasets(keys, "test_datasets", "eval_data");
  take_held_out(keys, "val_set_size");
  keys.copy("sequence_len", "seq", "512");
  if (!keys.flag("sample_packing")) keys.set("no_pack", "true");
  take_sizes(keys, "micro_batch_size", "1", "num_epochs", "1");
  take_optimizer(keys, "optimizer");
  take_schedule(keys, "lr_scheduler", "cosine");
  take_adapter(keys);
  take_objective(keys);
  take_tokens(keys);
  take_layout(keys, {{"tensor_parallel_size", "tp"},
                     {"context_parallel_size", "cp"},
                     {"expert_parallel_size", "ep"}});
  keys.copy("early_stopping_patience", "patience");
  if (keys.flag("use_tensorboard")) keys.set("tensorboard", "true");
  if (keys.flag("auto_resume_from_checkpoints")) keys.set("resume", "true");

  for (const std::string& plugin : keys.words("plugins")) {
    if (!plugin.ends_with("LigerPlugin") && !plugin.ends_with("CutCrossEntropyPlugin") &&
        !plugin.ends_with("KernelsPlugin") && !plugin.ends_with("SwanLabPlugin"))
      keys.cannot("plugins", "weft has nothing like " + plugin);
  }
  keys.differ_if_given({"loss_watchdog_*"}, "weft stops only for a loss that isn't finite");
  keys.differ_if_given({"processor_type"}, "weft trains on text alone, and refuses images");
  keys.differ_if_given({"streaming*"}, "weft reads all the data first");
  keys.require_off({"train_on_inputs"}, "weft learns only the replies of a conversation");
  keys.require_off({"gptq", "qat", "relora*", "loraplus_*", "unfrozen_parameters", "*reward_model",
                    "lora_fan_in_fan_out", "dataset_exact_deduplication"});
  keys.require_one_of("shuffle_merged_datasets", {"true"});
  keys.ignore({"model_type",
               "tokenizer_type",
               "tokenizer_use_*",
               "tokenizer_legacy",
               "strict",
               "dataset_prepared_path",
               "skip_prepare_dataset",
               "dataset_processes",
               "eot_tokens",
               "pad_to_sequence_len",
               "eval_sample_packing",
               "sample_packing_*",
               "batch_flattening",
               "pretrain_multipack_attn",
               "eval_batch_size",
               "eval_table_size",
               "*_kernel",
               "use_*kernels",
               "use_s*moe",
               "cut_cross_entropy",
               "*_attention",
               "*attn_impl",
               "flex_attn_*",
               "flash_optimum",
               "experts_implementation",
               "tiled_mlp",
               "device_map",
               "quantize_moe_experts",
               "gpu_memory_limit",
               "experimental_skip_move_to_device",
               "model_quantization_config*",
               "resize_token_embeddings_to_32x",
               "nf4_backend",
               "expert_parallel_backend",
               "freeze_mm_modules",
               "vllm"});
}

}  // namespace weft::importing
