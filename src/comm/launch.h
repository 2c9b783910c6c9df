#pragma once

#include "comm/socket.h"

namespace weft {

constexpr int kMostLocalRanks = 1024;

// Which launcher started this process, and with which rank, according to its environment.
struct Launch {
  enum class By : uint8_t {
    kNobody,
    kWeft,  // By --ranks, whose process is the coordinator.
    kMpirun,
    kSrun,
    kVariables,  // As one rank, by torchrun or the like.
    kCluster,    // As one host, by Kubeflow Trainer or an Indexed Job. It starts its own ranks.
  };
  static Launch from_environment();
  // Whether Kubernetes or Slurm started this process, and can start it again elsewhere.
  static bool is_scheduled();

  By by = By::kNobody;
  int index = 0, count = 1;  // These count ranks, or hosts under kCluster.
  Endpoint coordinator;      // If it has no port, rank 0 broadcasts the endpoint through MPI.
  std::string token;
  bool has_mpi = false;
  bool on_one_host = false;    // True only if that is known for certain.
  bool shares_output = true;   // All ranks' standard error ends up in one place.
  std::string ranks_per_host;  // Under kCluster: a number, or a word such as "auto", or empty.
};

// "gpu[07-09,12],login" gives "gpu07".
std::string first_slurm_host(std::string_view list);

}  // namespace weft
