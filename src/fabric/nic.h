#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace weft {

struct Capability {
  bool on() const { return why_off.empty(); }

  std::string why_off;
};

// One network device, as the plugin shows it to NCCL.
struct Nic {
  std::string name;
  std::string provider;            // As libfabric names it: "efa", "tcp;ofi_rxm".
  std::vector<std::string> rails;  // The links that it stripes over: one or more.
  int connections = 1;             // On each rail.
  int64_t speed_mbps = 0;          // Of all rails together.
  bool speed_is_known = false;     // Otherwise it is a default.
  double latency_us = 0;           // 0 where it is not known.
  uint64_t guid = 0;
  int64_t largest_message = 0;
  int64_t largest_piece = 0;   // What the provider is given at once.
  int key_bytes = 0;           // Of a registration's key.
  std::string pci_path;        // Under /sys/devices, or empty.
  std::string nearest_device;  // An accelerator's PCI address, "0000:53:00.0", or empty.
  int numa_node = -1;

  std::string fault;  // Why no endpoint opens on it. Only list_nics() tries.

  Capability gpu_memory;           // It reads and writes a GPU's memory by itself: GPUDirect.
  Capability dma_buf;              // That memory can be registered by a file descriptor.
  Capability global_registration;  // A registration holds for every connection.
  Capability ll_protocols;         // NCCL's LL and LL128 are safe over it.
};

struct NicList {
  std::vector<Nic> nics;
  std::string why_none;  // The reason, and the fix.
};

// The NICs that the network plugin would use here, under the present environment variables. A
// missing module or library gives none, and no exception.
NicList list_nics();

// The active RDMA devices in `sysfs` that none of `nics` sends through.
std::vector<std::string> unused_rdma_devices(const std::vector<Nic>& nics,
                                             const std::string& sysfs = "/sys");

// For people: a line of facts, then an indented line for each capability that is off.
std::string describe(const Nic& nic, int indent = 2);

}  // namespace weft

// The entry point of libweft-fabric.so.
extern "C" __attribute__((visibility("default"))) void weft_fabric_module(
    std::vector<weft::Nic>& nics);
