#include "cluster/tuner/tuner.h"

#include <cmath>

#include "fabric/discovery/quirks.h"

namespace weft {
namespace {

// In NCCL's order.
constexpr Algorithm kAlgorithms[] = {Algorithm::kTree, Algorithm::kRing};
constexpr Protocol kProtocols[] = {Protocol::kLowLatency, Protocol::kLowLatency128,
                                   Protocol::kSimple};
constexpr const char* kAlgorithmNames[] = {"Tree", "Ring"};
constexpr const char* kProtocolNames[] = {"LL", "LL128", "Simple"};
constexpr const char* kPatternNames[] = {"AllReduce", "AllGather", "ReduceScatter"};

std::optional<Pattern> pattern_of(nccl::Collective collective) {
  switch (collective) {
    case nccl::Collective::kAllReduce:
      return Pattern::kAllReduce;
    case nccl::Collective::kAllGather:
      return Pattern::kAllGather;
    case nccl::Collective::kReduceScatter:
      return Pattern::kReduceScatter;
    default:
      return std::nullopt;
  }
}

// The entry that NCCL would take, or -1.
int least_entry(std::span<const float> table) {
  int least = -1;
  for (int i = 0; i < std::ssize(table); ++i) {
    if (table[i] >= 0 && (least < 0 || table[i] < table[least])) least = i;
  }
  return least;
}

// Rules out LL and LL128, unless the user has left NCCL no other protocol. The network plugin warns
// about that case.
bool rule_out_ll_protocols(std::span<float> table, int protocols) {
  bool has_simple = false;
  for (size_t i = nccl::kSimple; i < table.size(); i += protocols) has_simple |= table[i] >= 0;
  for (size_t i = 0; has_simple && i < table.size(); ++i) {
    if (i % protocols != nccl::kSimple) table[i] = nccl::kRuledOut;
  }
  return has_simple;
}

}  // namespace

Tuner::Tuner(const Machine& machine, int ranks, int nodes)
    : only_simple_(nodes > 1 && (!machine.low_latency_protocols ||
                                 fabric::quirks_of(machine.provider).copies_by_cpu)) {
  const int local = ranks / nodes;
  try {
    if (ranks % nodes != 0 || local > machine.devices ||
        (nodes > 1 && machine.devices % local != 0)) {
      refuse("they don't lie evenly on {}, whose nodes have {} devices.", machine.name,
             machine.devices);
    }
    // The rest of each node is taken to be busy with teams like this one.
    team_ = {ranks, nodes > 1 ? machine.devices / local : 1};
    job_ = machine.for_job(team_.size * team_.stride);
    nccl::inform(nccl::kLogInit | nccl::kLogTuning,
                 fmt::format("tuning {} ranks on {} nodes of {}", ranks, nodes, machine.name));
  } catch (const InputError& error) {
    nccl::inform(nccl::kLogInit | nccl::kLogTuning,
                 fmt::format("not tuning {} ranks on {} nodes: {}", ranks, nodes, error.what()));
  }
}

void Tuner::choose(nccl::Collective collective, size_t bytes, std::span<float> table,
                   int protocols) {
  if (protocols != std::ssize(kProtocols)) return;
  if (only_simple_ && !rule_out_ll_protocols(table, protocols)) return;
  const std::optional<Pattern> pattern = pattern_of(collective);
  const int priced = std::min(table.size(), std::size(kAlgorithms) * protocols);
  const int usual = least_entry(table);
  if (!job_ || team_.size == 1 || !pattern || usual >= priced)
    return;  // Weft doesn't model NCCL's choice, so it can't tell whether another is faster.

  const Traffic traffic = {*pattern, team_, static_cast<double>(bytes)};
  int best = -1;
  double least = HUGE_VAL;
  for (int i = 0; i < priced; ++i) {
    if (table[i] < 0) continue;
    const std::optional<MessageCost> cost =
        collective_cost(*job_, traffic, kAlgorithms[i / protocols], kProtocols[i % protocols]);
    if (!cost || !(cost->seconds < least)) continue;
    best = i;
    least = cost->seconds;
  }
  if (best < 0) return;
  table[best] = 0;

  const auto index = static_cast<size_t>(*pattern);
  if (std::exchange(last_told_[index], std::pair(best, usual)) == std::pair(best, usual)) return;
  const auto name = [&](int entry) {
    return fmt::format("{} {}", kAlgorithmNames[entry / protocols],
                       kProtocolNames[entry % protocols]);
  };
  nccl::inform(nccl::kLogTuning,
               fmt::format("{} of {} bytes: {}, at {:.0f} us; NCCL would take {}",
                           kPatternNames[index], bytes, name(best), least * 1e6, name(usual)));
}

}  // namespace weft
