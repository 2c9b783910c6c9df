#include "cli/ranked_command.h"

#include "backends/devices.h"
#include "comm/rendezvous.h"
#include "comm/spawn.h"
#include "core/error.h"
#include "core/log.h"
#include "core/parallel.h"

namespace weft::cli {
namespace {

constexpr int kMostLocalRanks = 1024;

// As torchrun reads --nproc-per-node: a number, or a word for one rank on each accelerator.
int ranks_per_host(std::string_view wish, const std::string& device) {
  if (wish.empty()) return 1;
  if (wish == "auto" || wish == "gpu" || wish == "cpu") return count_devices(device_kind(device));
  std::string_view rest = wish;
  const int number = take_number(rest);
  if (number < 1 || number > kMostLocalRanks) {
    refuse("the number of ranks on each host is `{}`, and should be auto or from 1 to {}.", wish,
           kMostLocalRanks);
  }
  return number;
}

}  // namespace

void RankedCommand::declare_ranks(Options& options) {
  device_.declare(options);
  options.add("--ranks", ranks_, "Start this many ranks on this machine")
      .within(1, kMostLocalRanks);
  options.add("--start-timeout", deadlines_.start, "Seconds for all ranks to arrive").within(1);
  options.add("--rank-timeout", deadlines_.silence, "Seconds that a rank may give no sign of life")
      .within(1);
}

int RankedCommand::run() {
  const Launch launch = Launch::from_environment();
  const bool is_host = launch.by == Launch::By::kCluster;
  if (is_host || launch.count == 1) {
    const int ranks = ranks_    ? *ranks_
                      : is_host ? ranks_per_host(launch.ranks_per_host, device_.device)
                                : 1;
    if (ranks * launch.count == 1) {
      run_rank(nullptr);
      return 0;
    }
    const Verdict verdict =
        spawn_ranks(launch, ranks, device_kind(device_.device) != "cuda", deadlines_);
    if (!verdict.message.empty()) log_failure(verdict.message);
    return verdict.status;
  }
  if (launch.by != Launch::By::kWeft && ranks_.value_or(launch.count) != launch.count) {
    refuse("--ranks {}: a launcher has already started this job as {} ranks. Leave the option out.",
           *ranks_, launch.count);
  }

  Rendezvous rendezvous(launch, deadlines_);
  if (rendezvous.rank() != 0) mute_notes();
  if (!threads && std::getenv("OMP_NUM_THREADS") == nullptr) {
    set_thread_count(std::max(1, thread_count() / rendezvous.ranks_on_own_cores()));
  }
  try {
    run_rank(&rendezvous);
  } catch (const std::exception& error) {
    rendezvous.leave({exit_status_of(error), message_of(error)});
  }
  rendezvous.leave({});
}

}  // namespace weft::cli
