#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "core/error.h"
#include "core/units.h"
#include "session/model_setup.h"

namespace weft::cli {
namespace {

class BenchGenerate : public Command {
 public:
  void declare(Options& options) override {
    options.add("--batch", &batch_, "Sequences generated side by side").within(1, 1 << 16);
    options.add("--prompt-tokens", &prompt_tokens_, "Random tokens before each").within(1, 1 << 24);
    options.add("--max-tokens", &new_tokens_, "Tokens to generate for each").within(2, 1 << 24);
    options.take(job_options(config_), {"Model", "Device"});
  }

  int run() override {
    const ModelFiles files = ModelFiles::open(config_.model.name, Need::kConfig);
    const int64_t capacity = prompt_tokens_ + new_tokens_;
    if (files.config.learned_positions() && capacity > files.config.max_positions) {
      refuse("this model has positions for {} tokens. Lower --prompt-tokens or --max-tokens.",
             files.config.max_positions);
    }
    const Worker worker(config_, nullptr);
    const GeneratorSettings settings{batch_, capacity};
    const auto model =
        make_model(worker.backend(), files.config, files.lora, worker.precision(), settings);
    load_weights(*model, {}, config_.model);
    Generator generator(*model, settings);

    std::vector<Tokens> prompts(batch_, Tokens(prompt_tokens_));
    uint64_t drawn = 0;
    for (Tokens& prompt : prompts) {
      for (int32_t& id : prompt)
        id = static_cast<int32_t>(RandomKey().bits(drawn++) % files.config.vocab);
    }
    double seconds = 0;  // From each sequence's first new token to its last.
    const int64_t warmup_tokens = std::min<int64_t>(new_tokens_, 16);
    for (const int64_t wanted : {warmup_tokens, new_tokens_}) {
      std::vector<int64_t> counts(batch_);
      Stopwatch watch;
      generator.generate(prompts, {}, [&](int64_t slot, int32_t) {
        if (counts[slot] == 0) watch = {};
        return ++counts[slot] < wanted;
      });
      seconds = watch.seconds();
    }
    const double step_s = seconds / (new_tokens_ - 1);
    print({{"tokens_per_s", batch_ / step_s},
           {"step_ms", 1e3 * step_s},
           {"peak_gib", in_gib(worker.backend().peak_bytes())}},
          fmt::format("{:.0f} tokens/s, {:.2f} ms a step", batch_ / step_s, 1e3 * step_s));
    return 0;
  }

 private:
  JobConfig config_;
  int64_t batch_ = 1, prompt_tokens_ = 128, new_tokens_ = 256;
};

}  // namespace

std::unique_ptr<Command> bench_generate_command() { return std::make_unique<BenchGenerate>(); }

}  // namespace weft::cli
