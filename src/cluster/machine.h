#pragma once

// A cluster of equal nodes, as the simulator sees it. Sizes are in bytes, and times in seconds.

#include <array>
#include <string>
#include <vector>

#include "core/files.h"

namespace weft {

enum class OperationFamily : uint8_t { kProduct, kAttention, kStreaming };
OperationFamily family_of(std::string_view operation);

// The rate that one kind of operation was seen to reach at one shape. See cluster/work.h.
struct MeasuredRate {
  std::string operation, type;
  std::array<double, 3> shape;
  double rate;  // FLOP/s for products and attention, and otherwise bytes/s.
};

struct DeviceModel {
  std::string name;
  std::string backend = "none";  // The --device that drives it.
  double memory = 0;             // What a job may allocate.
  double bandwidth = 0;
  double fp32 = 0, bf16 = 0, fp8 = 0;  // Peak FLOP/s. 0 for a type that it lacks.
  bool prefers_fp32 = false;           // As the default precision, though it has bf16.
  int units = 1;                       // Multiprocessors or cores, each working on its own tile.
  double launch = 0;                   // The least that an operation takes.
  // Shares of the peaks that the best kernels keep up.
  double product_efficiency = 1, memory_efficiency = 1;
  double attention_efficiency = 0.5, portable_attention_efficiency = 0.5;
  double ramp = 0;  // Filling and emptying a product's pipeline costs as much as this much depth.
  bool fuses = false;  // Weft has a product for it that takes in an activation and an adapter.
  std::vector<MeasuredRate> measured;
};

enum class AttentionKernels : uint8_t {
  kFused,     // Written for this very device.
  kPortable,  // Fused, but written for any GPU, as FlashAttention-2 is.
  kUnfused,   // The scores go through memory.
};

// The program on the machine. The defaults are weft's; other values describe other trainers.
struct Software {
  // The host's time to give the device an operation, and a message.
  double dispatch = 6e-6, message_dispatch = 10e-6;
  double backward_dispatch = 1;  // That of a backward operation, as a multiple.
  double per_pass =
      0;  // If not 0, the host waits for the device before each pass, and then this long.
  double exposed = 0.1;  // The share of an overlapped message's time that compute loses to it.
  // Times, as multiples of weft's own kernels'.
  double products = 1, fp8_products = 1, attention = 1, streaming = 1;
  double blocking = 1;  // Of a message that compute waits for. Below 1, some of it is overlapped.
  AttentionKernels attention_kernels = AttentionKernels::kFused;
  int gradient_bytes = 4;              // Of each value, as it is sent.
  bool even_stages = false;            // As the layout's key `even`.
  bool recomputes_everything = false;  // Even a block's last product, whose result isn't needed.
};

struct Link {
  double latency = 0;
  double bandwidth = 0;   // Each way. 0 where the machine has no such link.
  double efficiency = 1;  // The share of it that collectives reach.
  int count = 0;          // In a node. 0 is one for each device.

  explicit operator bool() const { return bandwidth > 0; }
};

enum class LinkKind : uint8_t { kMembus, kUpi, kPci, kPeer, kNic };

// Switches that each join `devices` devices. Without tiers, the network never blocks.
struct Tier {
  int devices = 0;
  double oversubscription = 1;  // Bandwidth down, over bandwidth up to the next tier.
  double latency = 0;           // Added to a message that has to go up.
};

// A device's memory, or a socket's. Each is numbered across the whole machine.
struct Location {
  enum class Kind : uint8_t { kHost, kDevice } kind = Kind::kDevice;
  int index = 0;
};
enum class Distance : uint8_t { kSameSocket, kSameNode, kOtherNode };

struct Machine {
  std::string name;
  int nodes = 0;  // 0 for a kind of machine, of which a job gets as many nodes as it needs.
  int sockets = 1, cores = 1, devices = 1;  // In a node.
  DeviceModel device;
  Software software;

  Link membus, upi, pci, peer, nic;
  bool mesh = false;  // `peer` joins each pair of devices, and not each device to a switch.
  int rails = 1;      // The first tier joins only devices that are equal modulo this.
  std::string provider, nic_names;
  bool low_latency_protocols = true;  // Whether the network carries NCCL's LL and LL128 safely.
  std::vector<Tier> tiers;

  // The links between two memories, by [from][to][distance].
  using Route = std::vector<LinkKind>;
  std::array<std::array<std::array<Route, 3>, 2>, 2> routes;
  bool stores_and_forwards = false;  // A message crosses one link at a time, as in FlexFlow.

  const Link& link(LinkKind kind) const;
  const Route& route(Location::Kind from, Location::Kind to, Distance distance) const;
  // One message, alone on the machine.
  double transfer_seconds(Location from, Location to, double bytes) const;
  // The route between two devices as one link, while all devices use theirs.
  Link between_devices(Distance distance) const;
  // The part that a job of `count` ranks gets. Ranks on a CPU share out its cores and memory.
  Machine for_job(int count) const;
};

// "gpu:4" or "mem:1".
Location parse_location(std::string_view text, const Machine& machine);

// A preset's name, or a file in weft's format or FlexFlow's. docs/machines.md has the format.
Machine load_machine(const std::string& name);
// Each takes one part from a preset or a file.
DeviceModel load_device(const std::string& name);
Software load_software(const std::string& name);

std::string format_machine(const Machine& machine);

}  // namespace weft
