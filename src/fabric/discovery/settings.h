#pragma once

#include <optional>
#include <string>
#include <string_view>

namespace weft::fabric {

constexpr int kMostLanes = 8;  // A NIC's lanes are its rails times the connections on each.

// The WEFT_NET_ variables of docs/fabric.md. Unset ones take their defaults from quirks.h.
struct Settings {
  static Settings from_environment();

  std::string interfaces;
  std::string socket_interfaces;  // NCCL_SOCKET_IFNAME
  std::optional<int> rails;
  std::optional<int> connections;
  int copies = 1;
  bool gpu_memory = true;
  bool dma_buf = true;
  bool domain_per_thread = false;
  double timeout_seconds = 60;
};

// `filter` is written as NCCL_SOCKET_IFNAME is: prefixes between commas, with ^ in front to exclude
// them, and then = for whole names. An empty one admits all.
bool admits(std::string_view filter, std::string_view name);

}  // namespace weft::fabric
