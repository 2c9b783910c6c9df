#include "cli/ranked_command.h"

#include <unistd.h>

#include <thread>

#include "backends/devices.h"
#include "comm/rendezvous.h"
#include "comm/spawn.h"
#include "core/error.h"
#include "core/parallel.h"
#include "core/terminal.h"

namespace weft::cli {
namespace {

// Reads `wish` as torchrun reads --nproc-per-node: a number, or a word for one rank on each
// accelerator.
int ranks_per_host(std::string_view wish, const std::string& device) {
  if (wish.empty()) return 1;
  if (wish == "auto" || wish == "gpu" || wish == "cpu") return count_devices(device);
  std::string_view rest = wish;
  const int number = take_number(rest);
  if (number < 1 || number > kMostLocalRanks) {
    refuse("the number of ranks on each host is `{}`, and should be auto or from 1 to {}.", wish,
           kMostLocalRanks);
  }
  return number;
}

// Other threads may be stuck in a transport or a driver, so no destructor runs.
[[noreturn]] void end_process(const Verdict& verdict, bool says_why) {
  if (verdict.status != 0 && says_why) log_failure(verdict.message);
  // A launcher may kill all ranks when one fails, and must not cut off the one that says why.
  if (verdict.status != 0 && !says_why) std::this_thread::sleep_for(std::chrono::milliseconds(100));
  _exit(verdict.status);
}

}  // namespace

bool RankedCommand::leads(const Rendezvous* rendezvous) {
  return rendezvous == nullptr || rendezvous->rank() == 0;
}

int RankedCommand::run() {
  const auto& [wanted, deadlines] = config_.ranks;
  const Launch launch = Launch::from_environment();
  const bool is_host = launch.by == Launch::By::kCluster;
  if (is_host || launch.count == 1) {
    const int ranks = wanted    ? *wanted
                      : is_host ? ranks_per_host(launch.ranks_per_host, config_.device.name)
                                : 1;
    if (ranks * launch.count == 1) {
      run_rank(nullptr);
      return 0;
    }
    const Verdict verdict =
        spawn_ranks(launch, ranks, device_kind(config_.device.name).needs_mpi(), deadlines);
    if (!verdict.message.empty()) log_failure(verdict.message);
    return verdict.status;
  }
  if (launch.by != Launch::By::kWeft && wanted.value_or(launch.count) != launch.count) {
    refuse("--ranks {}: a launcher has already started this job as {} ranks. Leave the option out.",
           *wanted, launch.count);
  }

  Rendezvous rendezvous(launch, deadlines, end_process);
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
