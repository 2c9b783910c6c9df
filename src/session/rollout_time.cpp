#include "session/rollout_time.h"

#include "backends/dry/dry.h"
#include "core/error.h"
#include "infer/engine.h"
#include "session/memory_fit.h"

namespace weft {
namespace {

// Adds up the time that a device would take over the engine's operations.
class TimedBackend : public DryBackend {
 public:
  TimedBackend(const DeviceInfo& info, const Machine& machine)
      : DryBackend(info), machine_(machine) {}

  void execute(const ops::Op& op) override {
    // In a graph, a GPU starts each kernel while the one before it runs.
    const double launch = machine_.device.launch, busy = busy_seconds(op);
    seconds_ += machine_.device.kind().is_host ? launch + busy : std::max(launch, busy);
  }

  double take_seconds() { return std::exchange(seconds_, 0); }

 private:
  double busy_seconds(const ops::Op& op) const {
    const DeviceModel& device = machine_.device;
    const auto* attention = std::get_if<ops::PagedAttention>(&op);
    if (attention == nullptr) return seconds_of(work_of(op), device, {}) - device.launch;
    // Each sequence reads its keys and values once, however many queries it has.
    const double bytes =
        static_cast<double>((attention->k.cols + attention->v.cols) * size_of(attention->k.dtype) *
                            attention->sequences.count()) *
        attention->mean_visible;
    const double flops = ops::PagedAttention(*attention).signature().flops;
    return std::max(
        bytes / (device.bandwidth * device.memory_efficiency),
        flops / (peak_flops(device, attention->q.dtype) * device.portable_attention_efficiency));
  }

  const Machine& machine_;
  double seconds_ = 0;
};

// Prompts of `length`, no two of which begin alike, until each has its first token.
void prefill(Engine& engine, int64_t count, int64_t length, int64_t max_tokens, int64_t vocab) {
  int64_t started = 0;
  for (int64_t i = 0; i < count; ++i) {
    engine.submit({.prompt = Tokens(length, static_cast<int32_t>(i % vocab)),
                   .max_tokens = max_tokens,
                   .sampling = {.temperature = 1},
                   .scoring = Scoring()});
  }
  while (!engine.is_idle() && (engine.counts().waiting > 0 || started < count)) {
    const int64_t before = engine.counts().sampled_tokens;
    engine.step();
    started = max_tokens > 1 ? engine.counts().sampled_tokens - before : 0;
  }
}

// A decoding step's time grows evenly with the length, so the middle one stands for all.
double rollout_seconds(const TrainerSettings& settings, const EngineSettings& planned,
                       int64_t prompts, int64_t completions, int64_t prompt_tokens,
                       const DeviceInfo& device, const Machine& machine) {
  TimedBackend backend(device, machine);
  Model model(backend, Groups::alone(), settings.model, settings.lora,
              {settings.dtype, false, Arena::kUnlimited});
  const int64_t vocab = settings.model.vocab, new_tokens = settings.row_tokens - prompt_tokens;
  double seconds = 0;
  {
    Engine engine(model, planned);
    backend.take_seconds();
    prefill(engine, prompts, prompt_tokens, 1, vocab);
    seconds = backend.take_seconds();
  }
  const int64_t waves =
      ceil_div(completions, std::min(planned.sequences, planned.cache_tokens / planned.context));
  const int64_t together = ceil_div(completions, waves), middle = prompt_tokens + new_tokens / 2;
  // One pass takes in all the prompts, so that none grows meanwhile.
  Engine engine(model, {.context = middle + 2,
                        .sequences = together,
                        .cache_tokens = together * (middle + 2 + ops::kPageTokens),
                        .step_tokens = together * middle});
  prefill(engine, together, middle, 3, vocab);
  backend.take_seconds();
  engine.step();
  return seconds + backend.take_seconds() * static_cast<double>(waves * (new_tokens - 1));
}

}  // namespace

RolloutPrediction predict_rollout_step(const JobConfig& config, Setup setup, int64_t prompt_tokens,
                                       const Machine& machine) {
  auto& [settings, layout] = setup;
  require_whole_model(layout);
  const DeviceInfo device = machine.device.info();
  const StepRollouts rollouts(config);
  settings.row_tokens = prompt_tokens + config.generation.max_tokens;
  size_step(settings, config.step, rollouts, layout.dp);
  SilentCommunicator world(0, layout.ranks());
  fit_to_memory(settings, config.step, Groups(world, layout), device);

  const int64_t completions = rollouts.first_of(1, layout.dp);
  RolloutPrediction result{predict(setup, machine)};
  DeviceInfo room = device;  // A job that doesn't fit is described all the same.
  if (result.plan.memory.total() > device.memory) room.memory = Arena::kUnlimited / 2;
  const EnginePlan engine =
      plan_rollouts(config.engine, settings, completions, room, result.plan.memory);
  result.rollout_s =
      rollout_seconds(settings, engine.settings, ceil_div(completions, rollouts.generations),
                      completions, prompt_tokens, device, machine);

  StepTime& time = result.plan.time;
  const PolicySettings& policy = settings.loss.policy;
  // The reference's forward pass is half of a step under LoRA, and otherwise a third.
  const double reference = policy.kl_beta > 0 ? time.compute / (settings.lora.rank > 0 ? 2 : 3) : 0;
  for (double* part : {&time.compute, &time.communication, &time.host, &time.flops})
    *part *= static_cast<double>(policy.iterations);
  time.compute += reference + result.rollout_s;
  return result;
}

}  // namespace weft
