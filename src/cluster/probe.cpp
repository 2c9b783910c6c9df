#include "cluster/probe.h"

#include <fmt/format.h>
#include <hwloc.h>

#include <algorithm>
#include <numeric>

#include "backends/devices.h"
#include "cluster/collectives.h"
#include "cluster/routes.h"
#include "comm/benchmark.h"
#include "core/error.h"
#include "core/parallel.h"
#include "core/units.h"
#include "fabric/nic.h"

namespace weft {
namespace {

void read_topology(Machine& machine) {
  hwloc_topology_t topology = nullptr;
  if (hwloc_topology_init(&topology) != 0) fail("hwloc cannot start.");
  const std::unique_ptr<hwloc_topology, decltype(&hwloc_topology_destroy)> owner(
      topology, hwloc_topology_destroy);
  if (hwloc_topology_load(topology) != 0) fail("hwloc cannot read this machine's topology.");
  machine.sockets = std::max(1, hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_PACKAGE));
  machine.cores = std::max(1, hwloc_get_nbobjs_by_type(topology, HWLOC_OBJ_CORE));
}

// The fastest NICs are the ones that a job would use.
void read_nics(Machine& machine) {
  std::vector<Nic> nics = list_nics().nics;
  if (nics.empty()) return;
  const Nic fastest = *std::ranges::max_element(nics, {}, &Nic::speed_mbps);
  std::erase_if(nics, [&](const Nic& nic) { return nic.speed_mbps < fastest.speed_mbps; });
  for (const Nic& nic : nics)
    machine.nic_names += (machine.nic_names.empty() ? "" : ", ") + nic.name;
  machine.nic = {fastest.latency_us * 1e-6, static_cast<double>(fastest.speed_mbps) * 1e6 / 8, 0.92,
                 static_cast<int>(nics.size())};
  machine.provider = fastest.provider;
  machine.low_latency_protocols = fastest.ll_protocols.on();
}

// Sets `link` so that the model gives the times measured for a small and a large all-reduce.
void measure_link(Machine& machine, Link& link, Team team, const ProbeSite& site) {
  const int rank = site.world.rank();
  std::vector<int> members(team.size);
  for (int i = 0; i < team.size; ++i)
    members[i] = rank + (i - rank / team.stride % team.size) * team.stride;
  const std::unique_ptr<Communicator> group = site.world.split(members);
  const auto measured = [&](int64_t bytes, int64_t iterations) {
    return time_collective({.bytes = bytes, .iterations = iterations, .warmup = 2, .checks = 0},
                           *group, site.backend)
        .in_place->seconds;
  };
  const auto modelled = [&](int64_t bytes) {
    set_usual_routes(machine);
    return collective_cost(machine, {Pattern::kAllReduce, team, static_cast<double>(bytes)});
  };
  constexpr int64_t kSmall = 4 * kKiB, kLarge = 64 * kMiB;
  const double small = measured(kSmall, 50), large = measured(kLarge, 6);
  link = {.bandwidth = 1e9, .count = link.count};
  link.bandwidth *= modelled(kLarge).seconds / std::max(large - small, large / 2);
  const double bare = modelled(kSmall).seconds;
  link.latency = 1e-6;
  link.latency *= std::max(0.0, small - bare) / (modelled(kSmall).seconds - bare);
}

}  // namespace

Machine probe_machine(const ProbeSite& site) {
  const DeviceInfo& info = site.backend.info();
  Machine machine{.name = "this machine"};
  read_topology(machine);
  read_nics(machine);
  double hosts = site.local_rank == 0 ? 1 : 0;
  site.world.sum_on_host({&hosts, 1});
  machine.nodes = static_cast<int>(hosts);
  if (site.world.size() % machine.nodes != 0) {
    refuse("{} ranks on {} hosts can't be probed. Start equally many on each.", site.world.size(),
           machine.nodes);
  }
  const int local_ranks = site.world.size() / machine.nodes;
  const DeviceKind kind = info.kind();
  machine.devices = site.world.size() > 1 ? local_ranks : count_devices(kind.name);

  machine.device = {.name = info.description,
                    .backend = std::string(kind.is_host ? kHostKind.name : kind.name),
                    .memory = static_cast<double>(info.memory)};
  const bool on_host = kind.is_host;
  machine.device.memory /= on_host ? local_ranks : ceil_div(local_ranks, count_devices(kind.name));
  machine.device.units = on_host ? thread_count() : 128;
  measure_device(info.name, site.dtype, machine);
  if (on_host) {
    // On a CPU, the cores that compute also copy and sum the messages, so nothing overlaps.
    machine.software.exposed = 1;
    machine.peer = {.bandwidth = machine.membus.bandwidth / 3};
    machine.pci = {};
  }
  if (local_ranks > 1) measure_link(machine, machine.peer, {local_ranks, 1}, site);
  if (machine.nodes > 1) measure_link(machine, machine.nic, {machine.nodes, local_ranks}, site);
  set_usual_routes(machine);
  site.backend.forget_peak();  // A job may follow.
  return machine;
}

}  // namespace weft
