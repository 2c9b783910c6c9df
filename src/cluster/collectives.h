#pragma once

// What a collective costs on a machine's real links, while every other group like it does the same.

#include <optional>

#include "cluster/machine.h"

namespace weft {

enum class Pattern : uint8_t { kAllReduce, kAllGather, kReduceScatter, kAllToAll, kSend };

enum class Algorithm : uint8_t {
  kRing,
  kTree,          // A chain in each node, and two binary trees over the nodes. All-reduce alone.
  kHierarchical,  // Within the nodes, then across them on each rail, in slices that overlap.
};

// NCCL's: flags beside each 4 or 120 bytes save a round trip, and cost bandwidth.
enum class Protocol : uint8_t { kLowLatency, kLowLatency128, kSimple };

// Ranks 0, stride, 2 * stride and so on, where neighbouring ranks fill one node after another.
struct Team {
  int size = 1;
  int stride = 1;
};

struct Traffic {
  Pattern pattern;
  Team team;
  double bytes;  // Of one rank's larger buffer. kSend goes to the team's next rank.
};

struct MessageCost {
  double seconds = 0;
  double inner = 0, outer = 0;  // How long it keeps a device's links busy: in its node, and out.
};

// Absent where the algorithm doesn't do that pattern, or the network can't carry the protocol.
// `machine` comes from Machine::for_job().
std::optional<MessageCost> collective_cost(const Machine& machine, const Traffic& traffic,
                                           Algorithm algorithm, Protocol protocol);
// The quickest of them.
MessageCost collective_cost(const Machine& machine, const Traffic& traffic);

}  // namespace weft
