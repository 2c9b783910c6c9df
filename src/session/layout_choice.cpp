#include "session/layout_choice.h"

#include <algorithm>

#include "cluster/plan_files.h"
#include "core/error.h"
#include "core/log.h"
#include "train/agreement.h"

namespace weft::cli {
namespace {

// Each rank measured for itself, so all take the first one's choice.
void adopt_first_ranks(Communicator& world, Setup& setup) {
  auto& [settings, layout] = setup;
  layout = Layout::parse(first_ranks_text(world, layout.text()), world.size());
  double step[] = {static_cast<double>(settings.batch), static_cast<double>(settings.accum),
                   static_cast<double>(settings.recompute)};
  if (world.rank() != 0) std::ranges::fill(step, 0);
  world.sum_on_host(step);
  settings.batch = std::llround(step[0]);
  settings.accum = std::llround(step[1]);
  settings.recompute = static_cast<Recompute>(std::llround(step[2]));
}

}  // namespace

void Arrangement::declare(Options& options) {
  options.add("--machine", machine,
              "Predict the speed from this file or preset; --layout auto otherwise probes");
  options
      .add("--global-batch", global_batch,
           "Rows in a step under --layout auto (default: as without it)")
      .within(1);
}

void Arrangement::check(const StepOptions& step) const {
  if (global_batch && !step.plans_itself()) {
    refuse(
        "--global-batch goes with --layout auto. Otherwise a step has dp × --accum × --batch "
        "rows.");
  }
}

Plan Arrangement::best_plan(const TrainerSettings& settings, int ranks,
                            const Machine& whole) const {
  const int64_t rows =
      global_batch.value_or(std::min<int64_t>(settings.batch * settings.accum * ranks, INT32_MAX));
  return require_plans({settings, ranks, static_cast<int>(rows), 1}, whole)[0];
}

void Arrangement::begin(Job& job, const StepOptions& step, const ModelConfig& config) const {
  check(step);
  require_agreement(job.world(), {{"--layout or --machine",
                                   fmt::format("{} {}", step.plans_itself(), machine.empty())}});
  if (!step.plans_itself()) job.arrange(step, config);
}

std::optional<double> Arrangement::apply(Job& job, const StepOptions& step,
                                         TrainerSettings& settings) const {
  if (!simulates(step)) return {};

  if (machine.empty())
    note(
        "measuring this machine to plan for it. --machine with a file of weft probe's skips that.");
  Machine whole = machine.empty() ? job.probe(settings.dtype) : load_machine(machine);
  require_device(whole, settings.dtype);
  const int ranks = job.world().size();
  if (!step.plans_itself()) {
    if (!job.leads()) return {};
    return Simulation({settings, job.groups().place.layout}, whole.software)
        .time(whole.for_job(ranks))
        .seconds();
  }

  Plan best{{settings}};
  if (job.leads()) {
    whole.device.memory =
        std::min(whole.device.memory, static_cast<double>(job.backend().info().memory));
    best = best_plan(settings, ranks, whole);
  }
  adopt_first_ranks(job.world(), best.setup);
  settings = best.setup.settings;
  note("the best plan is --layout {} --batch {} --accum {} --recompute {}",
       best.setup.layout.text(), settings.batch, settings.accum, name_of(settings.recompute));
  job.arrange(best.setup.layout);
  return job.leads() ? std::optional(best.time.seconds()) : std::nullopt;
}

}  // namespace weft::cli
