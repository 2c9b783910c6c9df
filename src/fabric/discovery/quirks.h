#pragma once

// Facts that providers and platforms don't report, or report wrongly.

#include <algorithm>
#include <cstdint>
#include <string_view>

namespace weft::fabric {

struct ProviderQuirks {
  std::string_view name;
  bool uses_sockets = false;     // Its domains are the kernel's network interfaces.
  bool copies_by_cpu = false;    // With GPU memory it would call CUDA, which can deadlock NCCL.
  bool writes_in_order = false;  // A GPU that sees a flag arrive may trust the bytes before it.
  bool last_resort = false;
  int connections = 1;  // The default, if there are enough cores.
  // Devices whose firmware can fail on DMA-BUF's many small pages. One with no id may be among
  // them.
  std::string_view no_dma_buf[3] = {};
};

constexpr ProviderQuirks kProviderQuirks[] = {
    {.name = "efa", .no_dma_buf = {"0xefa0", "0xefa1", "0xefa2"}},
    {.name = "verbs", .writes_in_order = true},
    {.name = "tcp", .uses_sockets = true, .copies_by_cpu = true, .connections = 4},
    {.name = "net", .uses_sockets = true, .copies_by_cpu = true, .connections = 4},
    {.name = "udp", .uses_sockets = true, .copies_by_cpu = true, .last_resort = true},
    {.name = "sockets", .uses_sockets = true, .copies_by_cpu = true, .last_resort = true},
    {.name = "shm", .copies_by_cpu = true, .last_resort = true},
    {.name = "sm2", .copies_by_cpu = true, .last_resort = true},
};

struct PlatformQuirks {
  std::string_view product;  // As the firmware's DMI table names it.
  std::string_view provider;
  double latency_us = 0;
  int64_t link_mbps = 0;  // Overrides the speed that the driver reports.
};

constexpr PlatformQuirks kPlatformQuirks[] = {
    {.product = "p5.48xlarge", .provider = "efa", .latency_us = 75},
    {.product = "p5e.48xlarge", .provider = "efa", .latency_us = 75},
    {.product = "p6-b200.48xlarge", .provider = "efa", .latency_us = 35},
    {.product = "p5en.48xlarge", .provider = "efa", .latency_us = 35, .link_mbps = 200'000},
};

// Strips utility layers: "tcp;ofi_rxm" gives "tcp".
constexpr std::string_view core_of(std::string_view provider) {
  return provider.substr(0, provider.find(';'));
}

constexpr ProviderQuirks quirks_of(std::string_view provider) {
  const auto* row = std::ranges::find(kProviderQuirks, core_of(provider), &ProviderQuirks::name);
  return row != std::end(kProviderQuirks) ? *row : ProviderQuirks();
}

constexpr PlatformQuirks quirks_of(std::string_view product, std::string_view provider) {
  for (const PlatformQuirks& row : kPlatformQuirks) {
    if (row.product == product && row.provider == core_of(provider)) return row;
  }
  return {};
}

}  // namespace weft::fabric
