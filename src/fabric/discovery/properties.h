#pragma once

// Derives the NIC properties that NCCL sees from what libfabric and the host report. Nothing here
// touches the machine.

#include <span>

#include "fabric/discovery/settings.h"
#include "fabric/nic.h"

namespace weft::fabric {

struct Version {
  auto operator<=>(const Version&) const = default;

  int major = 0;
  int minor = 0;
};

struct PciPlace {
  std::string path;  // "/sys/devices/pci0000:00/0000:00:01.0/0000:01:00.0", or empty.
  int numa_node = -1;
};

// One link, as one provider describes it. What it doesn't say is left empty.
struct Offer {
  std::string provider;
  std::string domain;
  Version api;
  std::string device_name;
  std::string device_id;  // "0xefa1"
  uint64_t link_bps = 0;
  bool link_is_down = false;
  uint64_t guid = 0;
  PciPlace place;
  uint64_t largest_message = 0;
  int key_bytes = 0;
  bool registers_by_endpoint = false;  // FI_MR_ENDPOINT
  bool has_hmem = false;               // FI_HMEM, with the reads that a flush needs.
  bool spares_cuda = false;            // An endpoint agreed to make no CUDA calls.
};

struct Host {
  std::string product;  // "p5en.48xlarge"
  Version kernel;
  int cores = 1;
  std::vector<PciPlace> accelerators;
  // As CUDA sees them.
  int gpu_count = 0;
  int active_gpu = 0;
  bool gpu_has_dma_buf = false;
};

struct Adapter {
  Nic nic;
  std::vector<int> offers;  // For each rail, the index of its offer.
};

// The NICs of the best provider. `offers` are in libfabric's order, the best first.
std::vector<Adapter> make_adapters(std::span<const Offer> offers, const Host& host,
                                   const Settings& settings);

// FNV-1a: the same in every process and build.
constexpr uint64_t digest(std::string_view bytes) {
  uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : bytes) hash = (hash ^ static_cast<uint8_t>(byte)) * 0x100000001b3;
  return hash;
}

}  // namespace weft::fabric
