#pragma once

// Finds the rank, host or link that is much slower than its like.

#include <string>

#include "comm/communicator.h"
#include "ops/backend.h"

namespace weft {

struct ClusterSpeeds {
  struct Pair {
    int first, second;
    double bytes_per_s;
  };
  std::vector<std::string> hosts;  // For each rank,
  std::vector<double> flops;       // as these are.
  std::vector<Pair> pairs;
};

// Each rank times a matmul, and then an exchange of `bytes` with the ranks 1, 2, 4 and so on away.
// Every rank calls it, and gets all the results.
ClusterSpeeds measure_speeds(Communicator& world, Backend& backend, std::vector<std::string> hosts,
                             int64_t bytes);

// A sentence for each. A rank is compared with all others, and a link with those that likewise do
// or don't leave a host.
std::vector<std::string> find_stragglers(const ClusterSpeeds& speeds);

}  // namespace weft
