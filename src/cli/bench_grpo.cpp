#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "core/error.h"
#include "core/median.h"
#include "core/units.h"
#include "infer/engine.h"
#include "session/job_checks.h"
#include "session/memory_fit.h"
#include "session/model_setup.h"
#include "session/rollout_plan.h"
#include "train/policy_step.h"
#include "train/reference_weights.h"

namespace weft::cli {
namespace {

class BenchGrpo : public Command {
 public:
  void declare(Options& options) override {
    config_.objective = &objective_named("grpo");
    config_.generation.max_tokens = GenerationOptions::kTokensToScore;
    options.add("--steps", &steps_, "Steps to time, after one more; the median is reported")
        .within(1);
    options.add("--prompt-tokens", &prompt_tokens_, "Random tokens in each prompt")
        .within(1, 1 << 24);
    options.add("--uneven", &is_uneven_,
                "Completions end anywhere up to --max-tokens, and not all there");
    options.take(job_options(config_), {"--max-tokens", "--temperature", "--batch", "Rollouts",
                                        "Model", "Memory", "Method", "Engine", "Device"});
    options["--max-tokens"].within(1, 1 << 24);
  }

  int run() override {
    ModelFiles files = open_files(config_.model, Need::kConfig);
    const Worker worker(config_, nullptr);
    Backend& backend = worker.backend();
    TrainerSettings settings = trainer_settings(config_, files, worker.precision());
    require_frozen_base(config_.model, settings.lora.rank);
    settings.objective = config_.objective;
    settings.row_tokens = prompt_tokens_ + config_.generation.max_tokens;
    if (settings.row_tokens > files.config.positions())
      refuse("this model has positions for {} tokens. Lower --prompt-tokens or --max-tokens.",
             files.config.positions());
    const StepRollouts rollouts(config_);
    size_step(settings, config_.step, rollouts, 1);
    fit_to_memory(settings, config_.step, Groups::alone(), worker.device());
    MemoryPlan memory = require_memory(settings, {}, worker.device());
    const EnginePlan engine =
        plan_rollouts(config_.engine, settings, rollouts.count(), worker.device(), memory);
    const auto model = make_model(backend, Groups::alone(), settings, memory.arena);
    load_weights(*model, {}, config_.model);
    Trainer trainer(*model, settings);
    if (ReferenceWeights* reference = trainer.loss().reference_weights()) reference->keep();

    std::vector<double> step_s, rollout_s;
    double gap = 0;
    for (int64_t step = 0, updates = 0; step <= steps_; ++step) {
      const Stopwatch watch;
      const auto completions = sample(*model, engine.settings, rollouts, settings.loss.temperature,
                                      RandomKey().with(step));
      const double sampled = watch.seconds();
      const PolicyStep done = learn_from(completions, trainer, updates + 1, 1e-6);
      backend.finish();
      if (!done.result.applied) fail("the loss or the gradient is not finite at step {}.", step);
      updates += done.updates;
      gap = std::max(gap, done.logprob_gap.value_or(0));
      if (step == 0) continue;
      step_s.push_back(watch.seconds());
      rollout_s.push_back(sampled);
    }
    const double peak_gib = in_gib(backend.peak_bytes());
    print({{"step_s", median(step_s)},
           {"rollout_s", median(rollout_s)},
           {"peak_gib", peak_gib},
           {"planned_gib", in_gib(memory.total())},
           {"logprob_gap", gap},
           {"device", backend.info().description},
           {"precision", name_of(settings.dtype)}},
          fmt::format("{:.3f} s a step, of which {:.3f} for the rollouts, in {:.2f} GiB",
                      median(step_s), median(rollout_s), peak_gib));
    return 0;
  }

 private:
  // No completion has the advantage 0, so all are trained on.
  std::vector<Completion> sample(Model& model, const EngineSettings& settings,
                                 const StepRollouts& rollouts, float temperature,
                                 RandomKey key) const {
    std::vector<Completion> completions(rollouts.count());
    Engine engine(model, settings);
    for (int64_t i = 0; i < rollouts.count(); ++i) {
      Completion& c = completions[i];
      const RandomKey prompt = key.with("prompt").with(i / rollouts.generations);
      for (int64_t t = 0; t < prompt_tokens_; ++t)
        c.ids.push_back(static_cast<int32_t>(prompt.bits(t) % model.decoder.config().vocab));
      c.is_sampled.resize(prompt_tokens_);
      c.advantage = i % 2 == 0 ? 1 : -1;
      const int64_t most = config_.generation.max_tokens;
      engine.submit({.prompt = c.ids,
                     .max_tokens = is_uneven_ ? 1 + static_cast<int64_t>(key.bits(i) % most) : most,
                     .sampling = {.temperature = temperature, .key = key.with(i)},
                     .scoring = Scoring{.temperature = temperature},
                     .on_token = [&c](const Token& token) {
                       c.ids.push_back(token.id);
                       c.is_sampled.push_back(true);
                       c.logprobs.push_back(token.logprob);
                       return true;
                     }});
    }
    while (!engine.is_idle()) engine.step();
    return completions;
  }

  JobConfig config_;
  int64_t steps_ = 3, prompt_tokens_ = 128;
  bool is_uneven_ = false;
};

}  // namespace

std::unique_ptr<Command> bench_grpo_command() { return std::make_unique<BenchGrpo>(); }

}  // namespace weft::cli
