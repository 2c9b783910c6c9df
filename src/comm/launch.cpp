#include "comm/launch.h"

#include <cstdlib>

#include "comm/protocol.h"
#include "core/error.h"

namespace weft {
namespace {

using By = Launch::By;
using Names = std::initializer_list<const char*>;

constexpr int kDefaultPort = 29500;
constexpr int kMostRanks = 1 << 20;

// The first of `names` that is set.
const char* first_set(Names names) {
  for (const char* name : names) {
    if (const char* value = std::getenv(name); value != nullptr && *value != '\0') return name;
  }
  return nullptr;
}

bool is_set(Names names) { return first_set(names) != nullptr; }

std::string text_of(Names names) { return is_set(names) ? std::getenv(first_set(names)) : ""; }

int number_of(Names names, int least, int most) {
  const std::string text = text_of(names);
  std::string_view rest = text;
  const int number = take_number(rest);
  if (number < least || number > most || !rest.empty()) {
    refuse("the variable {} is `{}`, and should be a whole number from {} to {}.",
           is_set(names) ? first_set(names) : *names.begin(), text, least, most);
  }
  return number;
}

Launch placed(By by, Names index, Names count) {
  Launch launch{.by = by, .count = number_of(count, 1, kMostRanks)};
  launch.index = number_of(index, 0, launch.count - 1);
  launch.shares_output = by == By::kMpirun || by == By::kSrun;
  return launch;
}

// Launchers can be nested, as torchrun is in srun or in a pod, so the innermost is checked first.
Launch find_place() {
  if (is_set({"WEFT_RANKS"})) {
    return placed(By::kWeft, {"WEFT_RANK", "OMPI_COMM_WORLD_RANK"}, {"WEFT_RANKS"});
  }
  if (is_set({"TORCHELASTIC_RUN_ID"})) return placed(By::kVariables, {"RANK"}, {"WORLD_SIZE"});
  if (is_set({"OMPI_COMM_WORLD_SIZE"})) {
    return placed(By::kMpirun, {"OMPI_COMM_WORLD_RANK"}, {"OMPI_COMM_WORLD_SIZE"});
  }
  if (is_set({"PMI_SIZE"}) && !is_set({"SLURM_STEP_NUM_TASKS"})) {
    return placed(By::kMpirun, {"PMI_RANK"}, {"PMI_SIZE"});
  }
  if (is_set({"PET_NNODES"}) || (is_set({"JOB_COMPLETION_INDEX"}) && is_set({"NNODES"}))) {
    return placed(By::kCluster, {"PET_NODE_RANK", "JOB_COMPLETION_INDEX"},
                  {"PET_NNODES", "NNODES"});
  }
  if (is_set({"WORLD_SIZE"}) && is_set({"RANK", "JOB_COMPLETION_INDEX"})) {
    return placed(By::kVariables, {"RANK", "JOB_COMPLETION_INDEX"}, {"WORLD_SIZE"});
  }
  // A batch script has SLURM_NTASKS too, but is only one process.
  if (is_set({"SLURM_STEP_NUM_TASKS"})) {
    return placed(By::kSrun, {"SLURM_PROCID"}, {"SLURM_STEP_NUM_TASKS"});
  }
  return {};
}

int find_port(By by) {
  if (const Names names = {"MASTER_PORT", "PET_MASTER_PORT"}; is_set(names)) {
    const int port = number_of(names, 1, 65535);
    // torchrun keeps that port for its own store.
    return by == By::kVariables && is_set({"TORCHELASTIC_RUN_ID"}) ? port + 1 : port;
  }
  if (by == By::kMpirun) return 0;
  if (by != By::kSrun) return kDefaultPort;
  // Steps that share a host get different ports, below the kernel's ephemeral range.
  const int64_t job = number_of({"SLURM_JOB_ID"}, 0, INT32_MAX);
  return 20000 + (job * 37 + number_of({"SLURM_STEP_ID"}, 0, INT32_MAX)) % 9000;
}

}  // namespace

bool Launch::is_scheduled() {
  return is_set({"JOB_COMPLETION_INDEX", "PET_NNODES", "SLURM_STEP_NUM_TASKS"});
}

Launch Launch::from_environment() {
  Launch launch = find_place();
  launch.ranks_per_host = text_of({"PET_NPROC_PER_NODE", "NPROC_PER_NODE"});
  launch.token = text_of({"WEFT_JOB_TOKEN"});
  if (launch.count == 1) return launch;

  launch.has_mpi = is_set({"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK"});
  launch.on_one_host = launch.by == By::kSrun
                           ? text_of({"SLURM_STEP_NUM_NODES"}) == "1"
                           : launch.by != By::kCluster &&
                                 text_of({"LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE",
                                          "MPI_LOCALNRANKS"}) == std::to_string(launch.count);
  auto& [host, port] = launch.coordinator;
  host = launch.on_one_host ? "127.0.0.1" : text_of({"MASTER_ADDR", "PET_MASTER_ADDR"});
  if (host.empty() && launch.by == By::kSrun)
    host = first_slurm_host(text_of({"SLURM_STEP_NODELIST"}));
  if (host.empty() && launch.by != By::kMpirun) {
    refuse(
        "this is one of a job's {} processes, and MASTER_ADDR is not set. Set it to rank 0's host.",
        launch.count);
  }
  port = host.empty() ? 0 : find_port(launch.by);
  return launch;
}

std::string first_slurm_host(std::string_view list) {
  std::string host;
  bool in_brackets = false;
  bool past_first = false;
  for (const char letter : list) {
    if (letter == '[' || letter == ']') {
      in_brackets = letter == '[';
      past_first = false;
    } else if (in_brackets && (letter == ',' || letter == '-')) {
      past_first = true;
    } else if (letter == ',') {
      break;
    } else if (!past_first) {
      host += letter;
    }
  }
  return host;
}

}  // namespace weft
