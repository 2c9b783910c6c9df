#include "cli/arrangement.h"

#include <algorithm>

#include "cluster/plan_files.h"
#include "core/error.h"
#include "core/log.h"
#include "train/agreement.h"

namespace weft::cli {
namespace {

// Each rank measured for itself, so all take the first one's choice.
void adopt_first_ranks(Communicator& world, Setup& setup) {
  auto& [s, l] = setup;
  std::vector<double> v(10);
  if (world.rank() == 0) {
    const int64_t own[] = {l.dp,   l.tp, l.pp,    l.ep,    l.vpp,
                           l.zero, l.sp, s.batch, s.accum, static_cast<int>(s.recompute)};
    std::ranges::copy(own, v.begin());
  }
  world.sum_on_host(v);
  const std::vector<int> n(v.begin(), v.end());
  l = {n[0], n[1], n[2], n[3], n[4], n[5], n[6]};
  s.batch = n[7];
  s.accum = n[8];
  s.recompute = static_cast<Recompute>(n[9]);
}

}  // namespace

void Arrangement::declare(Options& options) {
  options.add("--machine", machine,
              "Predict the speed from this file or preset; --layout auto otherwise probes");
  options
      .add("--global-batch", global_batch,
           "Rows in a step under --layout auto (default: batch × accum × ranks)")
      .within(1);
}

void Arrangement::check(const StepOptions& step) const {
  if (global_batch && !step.plans_itself()) {
    refuse(
        "--global-batch goes with --layout auto. Otherwise a step has dp × --accum × --batch "
        "rows.");
  }
}

Plan Arrangement::best_plan(const StepOptions& step, const TrainerSettings& settings, int ranks,
                            const Machine& whole) const {
  const int64_t rows =
      global_batch.value_or(std::min<int64_t>(step.batch * step.accum * ranks, INT32_MAX));
  return require_plans({settings, ranks, static_cast<int>(rows), 1}, whole)[0];
}

std::optional<double> Arrangement::apply(Job& job, const StepOptions& step,
                                         TrainerSettings& settings) const {
  check(step);
  require_agreement(job.world(), {{"--layout or --machine",
                                   fmt::format("{} {}", step.plans_itself(), machine.empty())}});
  if (!step.plans_itself()) job.arrange(step, settings.model);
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
    best = best_plan(step, settings, ranks, whole);
  }
  adopt_first_ranks(job.world(), best.setup);
  settings = best.setup.settings;
  note("the best plan is --layout {} --batch {} --accum {} --recompute {}",
       best.setup.layout.text(), settings.batch, settings.accum, name_of(settings.recompute));
  job.arrange(best.setup.layout);
  return job.leads() ? std::optional(best.time.seconds()) : std::nullopt;
}

}  // namespace weft::cli
