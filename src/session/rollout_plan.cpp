#include "session/rollout_plan.h"

#include "core/error.h"

namespace weft {

// GRPO compares a prompt's completions. Distillation learns more from as many different prompts.
StepRollouts::StepRollouts(const JobConfig& config)
    : prompts(config.rollouts.prompts.value_or(config.rollouts.on_policy ? 32 : 8)),
      generations(config.rollouts.generations.value_or(config.rollouts.on_policy ? 1 : 8)) {}

void size_step(TrainerSettings& settings, const StepOptions& given, const StepRollouts& rollouts,
               int ranks) {
  if (given.accum)
    refuse(
        "a step has --prompts × --generations completions, which settles --accum. Leave it out.");
  const int64_t rows = rollouts.first_of(1, ranks);
  settings.batch = std::min(given.batch.value_or(rows), rows);
  settings.accum = ceil_div(rows, settings.batch);
}

EnginePlan plan_rollouts(const EngineOptions& given, const TrainerSettings& settings,
                         int64_t completions, const DeviceInfo& device, MemoryPlan& memory) {
  constexpr int64_t kAmpleSequences = 256;
  const EngineSettings wanted{
      .context = settings.row_tokens,
      .sequences = std::min(given.sequences.value_or(kAmpleSequences), completions),
      .cache_tokens = given.cache_tokens.value_or(0)};
  const EnginePlan plan = plan_engine(
      device, settings.model, settings.lora, settings.dtype,
      {.settings = wanted, .most_arena_bytes = device.memory - (memory.total() - memory.arena)});
  memory.arena = std::max(memory.arena, plan.arena_bytes);
  return plan;
}

void require_whole_model(const Layout& layout) {
  if (layout.ranks() == layout.dp && layout.ep == 1 && (layout.zero < 3 || layout.dp == 1)) return;
  refuse(
      "generating replies needs the whole model on each rank, and the layout {} divides it. Use "
      "--layout dp={}, with zero=2 at most. Or, if they are only for a --metric, give the run's "
      "checkpoints to weft eval.",
      layout.text(), layout.ranks());
}

}  // namespace weft
