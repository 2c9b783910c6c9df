#include "fabric/nic.h"

#include <fmt/format.h>

#include "core/modules.h"
#include "core/units.h"

namespace weft {

NicList list_nics() {
  NicList list;
  try {
    void* entry = load_module("fabric", "weft_fabric_module", "libfabric-dev");
    reinterpret_cast<decltype(&weft_fabric_module)>(entry)(list.nics);
  } catch (const std::exception& error) {
    list.why_none = error.what();
  }
  return list;
}

std::string describe(const Nic& nic, int indent) {
  std::vector<std::string> facts = {
      fmt::format("{} through {}", nic.name, nic.provider),
      fmt::format("{:g} Gb/s{}", nic.speed_mbps / 1e3, nic.speed_is_known ? "" : " (assumed)")};
  if (nic.latency_us > 0) facts.push_back(fmt::format("{:g} us", nic.latency_us));
  if (nic.rails.size() > 1) facts.push_back(fmt::format("rails {}", fmt::join(nic.rails, "+")));
  if (nic.connections > 1) facts.push_back(fmt::format("{} connections", nic.connections));
  facts.push_back("messages to " + format_bytes(nic.largest_message));
  const std::string function = nic.pci_path.substr(nic.pci_path.rfind('/') + 1);
  if (!function.empty()) facts.push_back("PCI " + function);
  if (nic.numa_node >= 0) facts.push_back(fmt::format("NUMA node {}", nic.numa_node));
  if (!nic.nearest_device.empty()) facts.push_back("nearest the device at " + nic.nearest_device);

  std::string lacks;
  for (const auto& [name, capability] : {std::pair{"GPU memory", &nic.gpu_memory},
                                         {"DMA-BUF", &nic.dma_buf},
                                         {"global registration", &nic.global_registration},
                                         {"LL protocols", &nic.ll_protocols}}) {
    if (capability->on()) {
      facts.emplace_back(name);
    } else {
      lacks += fmt::format("\n{:{}}no {}: {}", "", indent, name, capability->why_off);
    }
  }
  return fmt::format("{}{}", fmt::join(facts, ", "), lacks);
}

}  // namespace weft
