#pragma once

// NCCL's tuner interface, from v3 (NCCL 2.22) to v5 (2.28), field for field.

#include <cstddef>
#include <cstdint>

#include "fabric/nccl.h"

namespace weft::nccl {

enum class Collective : int { kBroadcast, kReduce, kAllGather, kReduceScatter, kAllReduce };

// NCCL passes its own time estimates as one flat table [algorithm][protocol], despite the pointer's
// type, and then picks the smallest entry. The rows after these two are CollNet, NVLS and PAT.
constexpr int kTree = 0, kRing = 1;
constexpr int kLl = 0, kLl128 = 1, kSimple = 2;
constexpr float kRuledOut = -1;

struct TunerV3 {
  const char* name;
  Result (*init)(size_t ranks, size_t nodes, Logger, void** context);
  Result (*choose)(void* context, Collective, size_t bytes, int grouped, float** table,
                   int algorithms, int protocols, int* channels);
  Result (*finalize)(void* context);
};

struct TunerV4 {
  const char* name;
  decltype(TunerV3::init) init;
  Result (*choose)(void* context, Collective, size_t bytes, int grouped, float** table,
                   int algorithms, int protocols, int is_registered, int* channels);
  Result (*finalize)(void* context);
};

struct TunerV5 {
  const char* name;
  Result (*init)(void** context, uint64_t communicator, size_t ranks, size_t nodes, Logger,
                 void* nvlink_domains, void* constants);
  decltype(TunerV4::choose) choose;
  Result (*finalize)(void* context);
};

}  // namespace weft::nccl
