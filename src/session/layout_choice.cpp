#include "session/layout_choice.h"

#include <algorithm>

#include "cluster/plan_files.h"
#include "core/error.h"
#include "core/log.h"
#include "model/layout_check.h"
#include "train/agreement.h"

namespace weft {
namespace {

// Only rank 0 plans, and this broadcasts its choice.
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
  settings.recompute_layers.reset();
}

}  // namespace

void check_layout_choice(const LayoutChoice& choice) {
  if (!choice.global_batch || choice.is_auto()) return;
  refuse(
      "--global-batch goes with --layout auto. Otherwise a step has dp × --accum × --batch rows.");
}

Layout given_layout(const JobConfig& config, const ModelConfig& model, int ranks) {
  const Layout layout = Layout::parse(config.layout.text, ranks);
  check_layout(model, layout, config.step.accum.value_or(1), ranks);
  return layout;
}

Plan best_plan(const LayoutChoice& choice, const TrainerSettings& settings, int ranks,
               const Machine& whole) {
  const int64_t rows = choice.global_batch.value_or(
      std::min<int64_t>(settings.batch * settings.accum * ranks, INT32_MAX));
  return require_plans({settings, ranks, static_cast<int>(rows), 1}, whole)[0];
}

std::optional<double> consult_planner(const LayoutChoice& choice, Worker& worker,
                                      TrainerSettings& settings) {
  const bool probes = choice.machine.empty();
  if (probes && !choice.is_auto()) return {};
  if (probes)
    note(
        "measuring this machine to plan for it. To skip that, give --machine a file from weft "
        "probe.");
  Machine whole = probes ? worker.probe() : load_machine(choice.machine);
  require_device(whole, settings.dtype);
  const int ranks = worker.world().size();
  if (!choice.is_auto()) {
    if (!worker.leads()) return {};
    return Simulation({settings, worker.groups().place.layout}, whole.software)
        .time(whole.for_job(ranks))
        .seconds();
  }

  Plan best{{settings}};
  if (worker.leads()) {
    whole.device.memory =
        std::min(whole.device.memory, static_cast<double>(worker.device().memory));
    best = best_plan(choice, settings, ranks, whole);
  }
  adopt_first_ranks(worker.world(), best.setup);
  settings = best.setup.settings;
  note("the best plan is --layout {} --batch {} --accum {} --recompute {}",
       best.setup.layout.text(), settings.batch, settings.accum, name_of(settings.recompute));
  worker.make_groups(best.setup.layout);
  return worker.leads() ? std::optional(best.time.seconds()) : std::nullopt;
}

}  // namespace weft
