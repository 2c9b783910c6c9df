#include "infer/engine_plan.h"

#include "backends/dry/dry.h"
#include "core/error.h"
#include "core/units.h"
#include "infer/engine.h"

namespace weft {
namespace {

// Enough tokens that a prompt's matmuls run at full speed, and few enough that a step is short.
int64_t usual_step_tokens(const DeviceInfo& device) { return device.uses_host_memory ? 512 : 4096; }

// Of the memory that is free, what a cache may take unasked. The host has other programs to run.
double share_for_cache(const DeviceInfo& device) { return device.uses_host_memory ? 0.5 : 0.9; }

// Runs the real engine on `dry`, for its exact memory.
class EnginePlanner {
 public:
  EnginePlanner(const DeviceInfo& device, const ModelConfig& config, const Lora& lora,
                DType precision)
      : dry_(device),
        model_(dry_, Groups::alone(), config, lora, {precision, false, Arena::kUnlimited}) {}

  int64_t bytes_beside_arena() const {
    return dry_.peak_bytes() - Arena::kUnlimited + dry_.workspace_bytes();
  }

  // Completes the settings, for a cache of this many tokens.
  EnginePlan plan(EngineSettings settings, int64_t cache_tokens) {
    settings.cache_tokens = cache_tokens;
    settings.context = std::min(settings.context, cache_tokens);
    if (settings.step_tokens == 0)
      settings.step_tokens = std::min(usual_step_tokens(dry_.info()), cache_tokens);
    settings.step_tokens = std::max(settings.step_tokens, settings.sequences);

    // The arena is laid out by capacity alone, so one short request shows what any would take.
    model_.arena.forget_peak();
    Engine engine(model_, settings);
    engine.submit({.prompt = Tokens(std::min<int64_t>(2, settings.context)), .max_tokens = 1});
    engine.step();
    engine.submit({.prompt = {0}, .max_tokens = 1});
    engine.step();
    return {settings, model_.arena.peak()};
  }

 private:
  DryBackend dry_;
  Model model_;
};

}  // namespace

EnginePlan plan_engine(const DeviceInfo& device, const ModelConfig& config, const Lora& lora,
                       DType precision, const EngineWish& wish) {
  EnginePlanner planner(device, config, lora, precision);
  const int64_t room = wish.most_arena_bytes.value_or(device.memory - planner.bytes_beside_arena());
  const auto usual_room = static_cast<int64_t>(share_for_cache(device) * static_cast<double>(room));
  EngineSettings settings = wish.settings;
  const int64_t least_context =
      wish.least_context > 0 ? std::min(wish.least_context, settings.context) : settings.context;
  const bool has_size = settings.cache_tokens > 0;
  if (has_size && settings.cache_tokens < least_context) {
    refuse("--cache-tokens {} is less than a sequence of {} tokens needs. Raise it.",
           settings.cache_tokens, least_context);
  }
  const auto whole_cache = [&] {
    return has_size ? settings.cache_tokens : settings.sequences * settings.context;
  };
  int64_t grown_room = usual_room;
  if (wish.most_spare_bytes) {
    grown_room = std::min(
        usual_room, planner.plan(settings, least_context).arena_bytes + *wish.most_spare_bytes);
  }
  if (const EnginePlan whole = planner.plan(settings, whole_cache());
      whole.arena_bytes <= (has_size ? room : grown_room))
    return whole;

  // Each sequence takes memory of its own too, for its logits and any recurrent state.
  int64_t fitting = has_size ? settings.cache_tokens : least_context;
  EnginePlan best = planner.plan(settings, fitting);
  while (settings.sequences > 1 && best.arena_bytes > (has_size ? room : usual_room / 2)) {
    settings.sequences /= 2;
    best = planner.plan(settings, fitting);
  }
  if (best.arena_bytes > room) {
    refuse("the model and {} tokens of cache need {}, and {} has {}. Ask for fewer tokens{}.",
           fitting, format_bytes(device.memory - room + best.arena_bytes), device.name,
           format_bytes(device.memory),
           precision == DType::kF32 ? ", or use --precision bf16" : "");
  }
  for (int64_t too_many = whole_cache() + 1; too_many - fitting > ops::kPageTokens;) {
    const int64_t middle = (fitting + too_many) / 2;
    const EnginePlan plan = planner.plan(settings, middle);
    if (plan.arena_bytes > grown_room) {
      too_many = middle;
    } else {
      fitting = middle;
      best = plan;
    }
  }
  return best;
}

}  // namespace weft
