#pragma once

#include "deploy/job.h"

namespace weft::deploy {

struct SlurmOptions {
  std::string time = "04:00:00";
  std::string partition, account;
};

// A script for sbatch that saves shortly before its time limit, and requeues itself.
std::string slurm_script(const ClusterJob& job, const SlurmOptions& options);

}  // namespace weft::deploy
