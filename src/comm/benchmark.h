#pragma once

#include <optional>

#include "comm/communicator.h"
#include "ops/backend.h"

namespace weft {

enum class Collective : uint8_t { kAllReduce, kAllGather, kReduceScatter, kAllToAll, kSendReceive };

inline bool is_sum(Collective collective) {
  return collective == Collective::kAllReduce || collective == Collective::kReduceScatter;
}

struct CollectiveTrial {
  Collective collective = Collective::kAllReduce;
  DType dtype = DType::kF32;
  int64_t bytes = 0;  // The size of the larger buffer.
  int64_t iterations = 20, warmup = 5, checks = 1;
};

// Sizes and the bus factor are as nccl-tests defines them.
struct CollectiveResult {
  struct Timing {
    double seconds;  // The mean over repetitions and ranks.
    int64_t wrong;   // The number of wrong values, over all ranks.
  };
  int64_t bytes, count;
  double bus_factor;
  std::optional<Timing> out_of_place, in_place;  // Absent if the collective has no such form.
};

// Every rank of `group` calls this.
CollectiveResult time_collective(const CollectiveTrial& trial, Communicator& group,
                                 Backend& backend);

}  // namespace weft
