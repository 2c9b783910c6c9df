#include "cluster/machine.h"

#include <algorithm>
#include <charconv>

#include "core/error.h"

namespace weft {
namespace {

int count_in_node(const Machine& machine, Location::Kind kind) {
  return kind == Location::Kind::kDevice ? machine.devices : machine.sockets;
}

// The latency that the switches add between two nodes.
double switch_latency(const Machine& machine, int64_t from_device, int64_t to_device) {
  double latency = 0;
  for (const Tier& tier : machine.tiers) {
    const bool crosses_rails =
        &tier == machine.tiers.data() && (from_device - to_device) % machine.rails != 0;
    if (from_device / tier.devices == to_device / tier.devices && !crosses_rails) break;
    latency += tier.latency;
  }
  return latency;
}

}  // namespace

OperationFamily family_of(std::string_view operation) {
  using enum OperationFamily;
  if (operation.starts_with("matmul")) return kMatmul;
  if (operation.starts_with("linear_attention")) return kLinearAttention;
  return operation.starts_with("attention") ? kAttention : kMemoryBound;
}

const Link& Machine::link(LinkKind kind) const {
  const Link* const all[] = {&membus, &upi, &pci, &peer, &nic};
  return *all[static_cast<int>(kind)];
}

const Machine::Route& Machine::route(Location::Kind from, Location::Kind to,
                                     Distance distance) const {
  return routes[static_cast<int>(from)][static_cast<int>(to)][static_cast<int>(distance)];
}

double Machine::transfer_seconds(Location from, Location to, double bytes) const {
  if (from.kind == to.kind && from.index == to.index) return 0;
  const auto node_of = [&](Location at) { return at.index / count_in_node(*this, at.kind); };
  const auto socket_of = [&](Location at) {
    return int64_t{at.index} * sockets / count_in_node(*this, at.kind);
  };
  const auto device_of = [&](Location at) {
    return int64_t{at.index} * devices / count_in_node(*this, at.kind);
  };
  const Distance distance = node_of(from) != node_of(to)       ? Distance::kOtherNode
                            : socket_of(from) != socket_of(to) ? Distance::kSameNode
                                                               : Distance::kSameSocket;
  double latency =
      distance == Distance::kOtherNode ? switch_latency(*this, device_of(from), device_of(to)) : 0;
  double on_wire = 0;
  for (const LinkKind kind : route(from.kind, to.kind, distance)) {
    const Link& hop = link(kind);
    if (!hop) refuse("{} doesn't describe a link that this transfer needs. Add it.", name);
    // A device with several NICs of its own stripes a message over them.
    const int stripes = kind == LinkKind::kNic ? std::max(1, hop.count / devices) : 1;
    const double seconds = bytes / (hop.bandwidth * stripes);
    latency += hop.latency;
    on_wire = stores_and_forwards ? on_wire + seconds : std::max(on_wire, seconds);
  }
  return latency + on_wire;
}

Link Machine::between_devices(Distance distance) const {
  Link whole{.bandwidth = 1e30};  // An empty route is free.
  for (const LinkKind kind : route(Location::Kind::kDevice, Location::Kind::kDevice, distance)) {
    const Link& hop = link(kind);
    const double share = hop.count > 0 ? static_cast<double>(hop.count) / devices : 1;
    whole.latency += hop.latency;
    whole.bandwidth = std::min(whole.bandwidth, hop.bandwidth * hop.efficiency * share);
  }
  return whole;
}

double Machine::offload_seconds(double bytes) const {
  if (device.kind().is_host) return 2 * bytes / device.bandwidth;
  if (!pci) refuse("{} has no [pci] to offload over. Add one.", name);
  const double share = pci.count > 0 ? std::min(1.0, static_cast<double>(pci.count) / devices) : 1;
  return pci.latency + bytes / (pci.bandwidth * pci.efficiency * share);
}

Machine Machine::for_job(int count) const {
  Machine part = *this;
  if (device.kind().is_host && nodes > 0 && count > int64_t{nodes} * devices) {
    part.devices = static_cast<int>(ceil_div(count, nodes));
    const double share = static_cast<double>(devices) / part.devices;
    DeviceModel& own = part.device;
    for (double* amount : {&own.memory, &own.bandwidth, &own.fp32, &own.bf16, &own.fp8})
      *amount *= share;
    for (MeasuredRate& sample : own.measured) sample.rate *= share;
    own.units = std::max(1, static_cast<int>(own.units * share));
  }
  part.nodes = static_cast<int>(ceil_div(count, part.devices));
  if (nodes > 0 && part.nodes > nodes) {
    refuse("--devices {}: {} has only {}. Raise the number of nodes in its file.", count, name,
           nodes * devices);
  }
  if (part.nodes > 1 && !part.between_devices(Distance::kOtherNode)) {
    refuse("--devices {} takes {} nodes, and {} has no [nic] to join them. Add one.", count,
           part.nodes, name);
  }
  if (count > 1 && part.devices > 1 && !part.between_devices(Distance::kSameSocket)) {
    refuse("{} has no [peer] or [pci] to join a node's devices. Add one.", name);
  }
  return part;
}

Location parse_location(std::string_view text, const Machine& machine) {
  const bool is_device = text.starts_with("gpu:");
  Location at{is_device ? Location::Kind::kDevice : Location::Kind::kHost, -1};
  if ((!is_device && !text.starts_with("mem:")) ||
      std::from_chars(text.begin() + 4, text.end(), at.index).ptr != text.end() || at.index < 0) {
    refuse("`{}` should be gpu:N or mem:SOCKET, numbered from 0 across the machine.", text);
  }
  const int64_t count = int64_t{machine.nodes} * count_in_node(machine, at.kind);
  if (machine.nodes > 0 && at.index >= count) {
    refuse("there is no {}: the last in {} is {}{}.", text, machine.name, text.substr(0, 4),
           count - 1);
  }
  return at;
}

}  // namespace weft
