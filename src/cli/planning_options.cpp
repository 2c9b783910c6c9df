#include "cli/planning_options.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/shell.h"
#include "core/units.h"
#include "data/shape.h"
#include "session/job_checks.h"
#include "session/lora_setup.h"
#include "session/memory_options.h"
#include "session/model_setup.h"
#include "session/rollout_plan.h"

namespace weft::cli {

void PlanningCommand::declare_planning(Options& options) {
  const Options job = job_options(config_);
  options.take(job, {"--model", "--quantize", "--from-scratch", "--objective", "--teacher",
                     "--optimizer", "--precision"});
  options["--model"].help = "A Hugging Face folder or hub name; only config.json is read";
  options["--model"].is_required = false;  // `simulate transfer` has no model.
  options["--objective"].help =
      "What the job learns; auto is pretrain. A dpo row has twice --seq tokens";
  options.section("Machine");
  options.take(job, {"--machine", "--memory-limit"});
  options["--machine"].help = "A preset such as dgx-h100, or a file from weft probe or FlexFlow";
  options.add("--machine-device", &machine_device_,
              "Put in another device: a100, h100, h200, or any machine's");
  options.add("--devices", &devices_, "How many devices the job gets").within(1, 1 << 20);
  options.choice("--attention", &attention_,
                 {{"fused", AttentionKernels::kFused}, {"unfused", AttentionKernels::kUnfused}},
                 "unfused models the trainers of before 2023, and implies --stack megatron-2021");
  options.add("--stack", &stack_, "Model another trainer's software, such as megatron-core");
  options.section("Results");
  options.add("--tokens", &budget_.tokens, "Give the time to train on this many, such as 15e12")
      .within(0, 1e20);
  options.add("--price", &budget_.price, "And the cost, at this much for a device and an hour")
      .within(0);
  options.add("--out", &out_, "Write plan.json into this folder, for weft report");
  options.add("--timeline", &timeline_, "Write a trace of one step for Perfetto to this file");
  options.section("Steps");
}

Machine PlanningCommand::open_machine() const {
  if (config_.model.name.empty() || config_.layout.machine.empty())
    refuse("give --model, and --machine with a preset such as dgx-h100 or a file.");
  if (budget_.price > 0 && budget_.tokens == 0)
    refuse("--price needs --tokens, to know for how long.");
  Machine machine = load_machine(config_.layout.machine);
  if (!machine_device_.empty()) machine.device = load_device(machine_device_);
  if (const std::optional<double> limit = config_.device.memory_limit)
    machine.device.memory = *limit * kGiB;
  const bool unfused = attention_ == AttentionKernels::kUnfused;
  if (!stack_.empty() || unfused)
    machine.software = load_software(stack_.empty() ? "megatron-2021" : stack_);
  AttentionKernels& kernels = machine.software.attention_kernels;
  if (attention_ && unfused != (kernels == AttentionKernels::kUnfused)) {
    kernels = *attention_;
    machine.software.attention = 1;  // It was fitted to the other kernels.
  }
  return machine;
}

TrainerSettings PlanningCommand::settings_for(const Machine& machine) const {
  const DeviceModel& device = machine.device;
  const DType dtype = config_.device.precision.value_or(
      device.prefers_fp32 || device.bf16 == 0 ? DType::kF32 : DType::kBF16);
  require_device(machine, dtype);
  ModelFiles files = open_files(config_.model, Need::kConfig);
  TrainerSettings settings = trainer_settings(config_, files, dtype);
  require_stored_base(config_.model.from_scratch, settings.lora.rank);
  require_frozen_base(config_.model, settings.lora.rank);
  settings.expect(objective_of(config_, DataKind::kStream));
  return settings;
}

std::string PlanningCommand::command_for(const Setup& setup, const Machine& machine) const {
  const auto& [s, layout] = setup;
  const StepRollouts rollouts(config_);
  const std::string sizes =
      samples_completions(config_)
          ? fmt::format("--prompts {} --generations {} --max-tokens {} --batch {}",
                        rollouts.prompts, rollouts.generations, config_.generation.max_tokens,
                        s.batch)
          : fmt::format("--seq {} --batch {} --accum {}", s.seq(), s.batch, s.accum);
  std::string text = fmt::format(
      "weft train --model {}{} --precision {} {} --layout {} {}", shell_word(config_.model.name),
      config_.model.from_scratch ? " --from-scratch" : "", name_of(s.dtype), sizes, layout.text(),
      fmt::join(memory_flags(s), " "));
  if (config_.objective != nullptr) text += fmt::format(" --objective {}", config_.objective->name);
  if (!config_.teacher.empty()) text += " --teacher " + shell_word(config_.teacher);
  if (config_.rollouts.on_policy) text += " --on-policy";
  const PolicySettings& policy = s.loss.policy;
  if (policy.iterations > 1) text += fmt::format(" --iterations {}", policy.iterations);
  if (policy.kl_beta > 0) text += fmt::format(" --kl-beta {}", policy.kl_beta);
  if (JobConfig copy = config_; s.optimizer.kind != OptimizerKind::kAdamW)
    text += " --optimizer " + job_options(copy)["--optimizer"].text();
  text += as_flags(config_.lora);
  if (config_.model.quantize)
    text += fmt::format(" --quantize {}", name_of(*config_.model.quantize));
  if (s.balance == BalanceScope::kMicroBatch) text += " --balance micro-batch";
  if (machine.nodes == 1 && layout.ranks() > 1) text += fmt::format(" --ranks {}", layout.ranks());
  return text;
}

void PlanningCommand::write_files(const Json& plans, const Plan& first,
                                  const Machine& machine) const {
  if (!out_.empty()) write_plan_file(out_, config_.model.name, plans, first, machine);
  if (!timeline_.empty()) write_simulated_timeline(timeline_, first.setup, machine);
}

std::string PlanningCommand::total_of(const Json& plan) const {
  if (!plan.contains("total_s")) return "";
  return fmt::format("{} tokens take {}{}", format_count(budget_.tokens),
                     format_duration(plan["total_s"]),
                     plan.contains("cost") ? ", and cost " + format_count(plan["cost"]) : "");
}

}  // namespace weft::cli
