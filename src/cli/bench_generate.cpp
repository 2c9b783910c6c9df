#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "core/error.h"
#include "core/units.h"
#include "infer/engine.h"
#include "session/lora_setup.h"
#include "session/model_setup.h"

namespace weft::cli {
namespace {

class BenchGenerate : public Command {
 public:
  void declare(Options& options) override {
    options.add("--batch", &batch_, "Sequences generated side by side").within(1, 1 << 16);
    options.add("--prompt-tokens", &prompt_tokens_, "Random tokens before each").within(1, 1 << 24);
    options.add("--max-tokens", &new_tokens_, "Tokens to generate for each").within(2, 1 << 24);
    options.add("--adapters", &adapters_, "With --lora: the sequences take turns among this many")
        .within(1, 256);
    options.take(job_options(config_), {"--temperature", "--top-k", "--top-p", "--lora",
                                        "--lora-targets", "Model", "Device"});
    options["--lora"].help = "With an unmerged adapter of this rank";
  }

  int run() override {
    ModelFiles files = open_files(config_.model, Need::kConfig);
    add_adapter(config_.lora, files);
    if (adapters_ > 0) {
      if (files.lora.rank == 0) refuse("--adapters needs their rank. Add --lora RANK.");
      files.lora.stacked = adapters_;
      files.lora.rank *= adapters_;
    }
    const int64_t context = prompt_tokens_ + new_tokens_;
    if (files.config.learned_positions() && context > files.config.max_positions) {
      refuse("this model has positions for {} tokens. Lower --prompt-tokens or --max-tokens.",
             files.config.max_positions);
    }
    const Worker worker(config_, nullptr);
    const EnginePlan plan = plan_engine(worker.device(), files.config, files.lora,
                                        worker.precision(), {{context, batch_, batch_ * context}});
    if (plan.settings.sequences < batch_)
      refuse("only {} such sequences fit. Lower --batch.", plan.settings.sequences);
    Model model(worker.backend(), Groups::alone(), files.config, files.lora,
                {worker.precision(), false, plan.arena_bytes});
    load_weights(model, {}, config_.model);
    Engine engine(model, plan.settings);

    constexpr int64_t kWarmUpSteps = 4;
    measure(engine, files.config.vocab, kWarmUpSteps);
    const auto [prefill_s, decode_s, tokens] = measure(engine, files.config.vocab, new_tokens_);
    const double rate = static_cast<double>(tokens) / decode_s;
    const double step_ms = 1e3 * static_cast<double>(batch_) / rate;
    print({{"tokens_per_s", rate},
           {"step_ms", step_ms},
           {"prefill_s", prefill_s},
           {"peak_gib", in_gib(worker.backend().peak_bytes())}},
          fmt::format("{:.0f} tokens/s, {:.2f} ms a step, after {:.3f} s for the prompts", rate,
                      step_ms, prefill_s));
    return 0;
  }

 private:
  struct Times {
    double prefill_s;  // Until every sequence has its first token.
    double decode_s;   // From then on, while they all grow.
    int64_t tokens;    // That came in the second of those.
  };

  // No two prompts begin alike, so nothing is found in the cache.
  Times measure(Engine& engine, int64_t vocab, int64_t most_steps) {
    const GenerationOptions& options = config_.generation;
    std::vector<Engine::Id> ids;
    int64_t started = 0;
    bool has_ended = false;
    for (int64_t i = 0; i < batch_; ++i) {
      Request request{
          .prompt = Tokens(prompt_tokens_),
          .max_tokens = new_tokens_,
          .sampling = {.temperature = static_cast<float>(options.temperature.value_or(0)),
                       .top_k = static_cast<int32_t>(std::min(options.top_k.value_or(0), vocab)),
                       .top_p = static_cast<float>(options.top_p.value_or(1)),
                       .key = Sampling::key_of(0, i)}};
      for (int32_t& id : request.prompt)
        id = static_cast<int32_t>(RandomKey().bits(drawn_++) % vocab);
      if (adapters_ > 0) request.adapter = static_cast<int32_t>(i % adapters_);
      request.on_token = [&started, is_first = true](const Token&) mutable {
        started += std::exchange(is_first, false) ? 1 : 0;
        return true;
      };
      request.on_finish = [&has_ended](Finish, int64_t) { has_ended = true; };
      ids.push_back(engine.submit(std::move(request)));
    }
    const Stopwatch watch;
    while (started < batch_ && !engine.is_idle()) engine.step();
    if (started < batch_) fail("the model's logits are not finite.");
    const double prefill_s = watch.seconds();
    const int64_t before = engine.counts().sampled_tokens;
    has_ended = false;
    for (int64_t step = 0; step < most_steps && !has_ended; ++step) engine.step();
    const double decode_s = watch.seconds() - prefill_s;
    for (const Engine::Id id : ids) engine.cancel(id);
    return {prefill_s, decode_s, engine.counts().sampled_tokens - before};
  }

  JobConfig config_;
  int64_t batch_ = 1, prompt_tokens_ = 128, new_tokens_ = 256, adapters_ = 0;
  uint64_t drawn_ = 0;
};

}  // namespace

std::unique_ptr<Command> bench_generate_command() { return std::make_unique<BenchGenerate>(); }

}  // namespace weft::cli
