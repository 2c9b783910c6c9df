#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "cli/commands.h"
#include "cli/ranked_command.h"
#include "core/error.h"
#include "core/log.h"
#include "core/median.h"
#include "core/units.h"
#include "session/job_checks.h"
#include "session/layout_choice.h"
#include "session/memory_fit.h"
#include "session/memory_options.h"
#include "session/model_setup.h"
#include "session/run_plan.h"

namespace weft::cli {
namespace {

class BenchTrain : public RankedCommand {
 public:
  void declare(Options& options) override {
    options.add("--steps", &steps_, "Steps to time; the median is reported").within(1);
    options.add("--warmup", &warmup_, "Steps to run first").within(0);
    options.take(job_options(config_), {"--optimizer", "Model", "Steps", "Memory", "Method",
                                        "Device", "Ranks", "Planning"});
  }

  void run_rank(Rendezvous* rendezvous) override {
    const Stopwatch since_start;
    ModelFiles files = open_files(config_.model, Need::kConfig);
    Worker worker(config_, rendezvous);
    Backend& backend = worker.backend();
    TrainerSettings settings = trainer_settings(config_, files, worker.precision());
    require_frozen_base(config_.model, settings.lora.rank);
    check_layout_choice(config_.layout);
    if (!config_.layout.is_auto())
      worker.make_groups(given_layout(config_, settings.model, worker.world().size()));
    if (config_.device.memory_limit && worker.has_groups()) {
      fit_to_memory(settings, config_.step, worker.groups(), worker.device());
      note("chosen for this job: --batch {}, --accum {}, {}", settings.batch, settings.accum,
           fmt::join(memory_flags(settings), ", "));
    }
    const std::optional<double> predicted = consult_planner(config_.layout, worker, settings);
    const MeshCoordinate& place = worker.groups().place;
    const MemoryPlan memory = require_memory(settings, place, worker.device());
    const auto model = make_model(backend, worker.groups(), settings, memory.arena);
    load_weights(*model, {}, config_.model);
    Trainer trainer(*model, settings);

    std::vector<double> seconds;
    double first_step_s = 0;
    StepResult result;
    for (int64_t step = 1; step <= warmup_ + steps_; ++step) {
      const Stopwatch watch;
      const Scope scope(backend, fmt::format("step {}", step));
      const RandomKey key =
          RandomKey().with(config_.model.seed.value_or(0)).with(step).with(place.dp());
      result = trainer.step(random_batches(settings, settings.batch, key), step, 1e-4);
      backend.finish();
      if (!result.applied) fail("the loss or the gradient is not finite at step {}.", step);
      if (step > warmup_) seconds.push_back(watch.seconds());
      if (step == 1) first_step_s = since_start.seconds();
    }
    const double step_s = median(seconds);
    const double rate = result.totals.tokens / step_s;
    if (!worker.leads()) return;
    const double used_gib = in_gib(memory.measured(*model));
    Json figures = {{"tokens_per_s", rate},
                    {"step_ms", 1e3 * step_s},
                    {"peak_gib", in_gib(backend.peak_bytes())},
                    {"used_gib", used_gib},
                    {"planned_gib", in_gib(memory.total())},
                    {"host_gib", in_gib(backend.peak_pinned_bytes())},
                    {"first_step_s", first_step_s},
                    {"trained_parameters", count_parameters(settings, settings.lora.rank > 0)},
                    {"loss", result.totals.mean_loss()},
                    {"device", backend.info().description},
                    {"precision", name_of(settings.dtype)}};
    if (predicted) figures["predicted_step_ms"] = 1e3 * *predicted;
    print(figures,
          fmt::format("{:.0f} tokens/s, {:.1f} ms a step{}, {:.2f} GiB", rate, 1e3 * step_s,
                      predicted ? fmt::format(" ({:.1f} predicted)", 1e3 * *predicted) : "",
                      used_gib));
  }

 private:
  int64_t steps_ = 6, warmup_ = 2;
};

}  // namespace

std::unique_ptr<Command> bench_train_command() { return std::make_unique<BenchTrain>(); }

}  // namespace weft::cli
