#include "fabric/discovery/properties.h"

#include <fmt/core.h>

#include <bit>

#include "fabric/discovery/quirks.h"

namespace weft::fabric {
namespace {

constexpr int64_t kAssumedMbps = 10'000;  // As NCCL assumes of a socket.
constexpr int kCoresForAConnection = 4;   // Each connection after the first has its own thread.
constexpr uint64_t kLargestPiece = uint64_t{1} << 30;
constexpr int64_t kLargestMessage = int64_t{1} << 32;  // A message's size is sent in four bytes.
constexpr std::string_view kLocalInterfaces = "^lo,docker,virbr";

const std::string& name_of(const Offer& offer) {
  return offer.device_name.empty() ? offer.domain : offer.device_name;
}

// One offer for each link of the best provider. Those that reach no other host come last.
std::vector<int> choose_links(std::span<const Offer> offers, const Settings& settings) {
  std::vector<int> links;
  int best = 0;
  for (int i = 0; i < std::ssize(offers); ++i) {
    const Offer& offer = offers[i];
    const ProviderQuirks quirks = quirks_of(offer.provider);
    const bool follows_nccl = quirks.uses_sockets && settings.interfaces.empty();
    const std::string& filter = follows_nccl ? settings.socket_interfaces : settings.interfaces;
    if (offer.link_is_down || !admits(filter, name_of(offer))) continue;

    const bool is_named = !filter.empty() && !filter.starts_with('^');
    const bool is_local = !is_named && !admits(kLocalInterfaces, name_of(offer));
    const int merit = quirks.last_resort ? (is_local ? 1 : 2) : (is_local ? 3 : 4);
    if (merit > best) links.clear();
    best = std::max(best, merit);
    const auto excludes_it = [&](int link) {
      return offers[link].provider != offer.provider || offers[link].domain == offer.domain;
    };
    if (merit == best && std::ranges::none_of(links, excludes_it)) links.push_back(i);
  }
  return links;
}

// How many levels of the PCI tree the two share: 1 is a host bridge, 2 a root port, and more a
// switch.
int shared_levels(const PciPlace& a, const PciPlace& b) {
  const auto shared_end = std::ranges::mismatch(a.path, b.path).in1;
  const int slashes = std::count(a.path.begin(), shared_end, '/');
  return std::max(0, slashes - 3);  // Not counting the slashes of "/sys/devices/".
}

struct Bundle {
  std::vector<int> rails;
  const PciPlace* device = nullptr;
};

// Among accelerators that are equally near, the one with the fewest links so far.
const PciPlace* nearest_device(const PciPlace& link, const Host& host,
                               const std::vector<Bundle>& bundles) {
  if (link.path.empty() || host.accelerators.empty()) return nullptr;
  return &*std::ranges::max_element(host.accelerators, {}, [&](const PciPlace& device) {
    int links = 0;
    for (const Bundle& bundle : bundles)
      links += bundle.device == &device ? bundle.rails.size() : 0;
    return std::tuple(shared_levels(link, device), link.numa_node == device.numa_node, -links);
  });
}

// The links that an accelerator has under its own switch become the rails of one NIC. Where the
// user gives a number of rails, others are joined too.
std::vector<Bundle> bundle_rails(std::span<const Offer> offers, const Host& host,
                                 const Settings& settings) {
  std::vector<Bundle> bundles;
  for (const int link : choose_links(offers, settings)) {
    const PciPlace* device = nearest_device(offers[link].place, host, bundles);
    const auto may_join = [&](int rail) {
      return settings.rails ||
             (device != nullptr && shared_levels(offers[rail].place, *device) >= 2);
    };
    const auto joined = std::ranges::find_if(bundles, [&](const Bundle& bundle) {
      return bundle.device == device && may_join(link) && may_join(bundle.rails[0]) &&
             std::ssize(bundle.rails) < settings.rails.value_or(kMostLanes);
    });
    if (joined != bundles.end()) {
      joined->rails.push_back(link);
    } else {
      bundles.push_back({{link}, device});
    }
  }
  return bundles;
}

std::string why_no_gpu_memory(const Offer& offer, const Settings& settings) {
  if (!settings.gpu_memory) return "WEFT_NET_GPU_MEMORY is 0";
  if (quirks_of(offer.provider).copies_by_cpu) {
    return fmt::format("{} moves bytes with the processor", core_of(offer.provider));
  }
  if (!offer.has_hmem) return "the provider lacks FI_HMEM. Install a libfabric built with CUDA";
  if (!offer.spares_cuda && core_of(offer.provider) == "verbs")
    return "libfabric's rxm layer would call CUDA. NCCL's own transport is faster on this NIC";
  if (!offer.spares_cuda) {
    return "the provider would call CUDA to reach it. Load nvidia-peermem, or the open GPU driver";
  }
  return "";
}

std::string why_no_dma_buf(const Offer& offer, const Host& host, const Settings& settings) {
  if (!why_no_gpu_memory(offer, settings).empty()) return "it needs GPU memory";
  if (!settings.dma_buf) return "WEFT_NET_DMA_BUF is 0";
  if (offer.api < Version{1, 20}) return "it needs libfabric 1.20 or later";
  if (host.kernel < Version{5, 12}) return "it needs Linux 5.12 or later";
  if (!host.gpu_has_dma_buf) return "the GPU or its driver can't export one";
  const ProviderQuirks quirks = quirks_of(offer.provider);
  if (quirks.no_dma_buf[0].empty()) return "";
  if (offer.device_id.empty()) return "the device gives no id, and early ones fail with it";
  if (std::ranges::count(quirks.no_dma_buf, offer.device_id) == 0) return "";
  return fmt::format("the firmware of device {} can fail with it", offer.device_id);
}

std::string why_no_global_registration(const Offer& offer, const Settings& settings) {
  if (offer.registers_by_endpoint) return "the provider ties each to an endpoint";
  return settings.domain_per_thread ? "WEFT_NET_DOMAIN_PER_THREAD is 1" : "";
}

std::string why_no_ll_protocols(const Offer& offer, const Settings& settings) {
  if (!quirks_of(offer.provider).writes_in_order) {
    return fmt::format("{} doesn't promise whole 8-byte writes", core_of(offer.provider));
  }
  return why_no_gpu_memory(offer, settings).empty() ? "" : "they need GPU memory";
}

Nic make_nic(const Bundle& bundle, std::span<const Offer> offers, const Host& host,
             const Settings& settings) {
  const Offer& first = offers[bundle.rails[0]];
  const PlatformQuirks platform = quirks_of(host.product, first.provider);
  const int connections = settings.connections.value_or(
      std::clamp(host.cores / kCoresForAConnection, 1, quirks_of(first.provider).connections));
  Nic nic = {.name = name_of(first),
             .provider = first.provider,
             .connections = std::min<int>(connections, kMostLanes / bundle.rails.size()),
             .speed_is_known = true,
             .latency_us = platform.latency_us,
             .guid = first.guid != 0 ? first.guid : digest(first.place.path + first.domain),
             .key_bytes = first.key_bytes,
             .pci_path = first.place.path,
             .numa_node = first.place.numa_node};
  if (bundle.device != nullptr) {
    nic.nearest_device = bundle.device->path.substr(bundle.device->path.rfind('/') + 1);
  }
  // Stripes are of equal size, so a NIC is limited by its weakest rail.
  int64_t slowest = INT64_MAX;
  uint64_t piece = kLargestPiece;
  const auto limit = [](Capability& capability, std::string why_off) {
    if (capability.on()) capability.why_off = std::move(why_off);
  };
  for (const int rail : bundle.rails) {
    const Offer& offer = offers[rail];
    nic.rails.push_back(name_of(offer));
    const int64_t mbps = platform.link_mbps > 0 ? platform.link_mbps : offer.link_bps / 1'000'000;
    nic.speed_is_known &= mbps > 0;
    slowest = std::min(slowest, mbps > 0 ? mbps : kAssumedMbps);
    piece = std::min(piece, offer.largest_message);
    limit(nic.gpu_memory, why_no_gpu_memory(offer, settings));
    limit(nic.dma_buf, why_no_dma_buf(offer, host, settings));
    limit(nic.global_registration, why_no_global_registration(offer, settings));
    limit(nic.ll_protocols, why_no_ll_protocols(offer, settings));
  }
  nic.speed_mbps = slowest * std::ssize(bundle.rails);
  nic.largest_piece = std::bit_floor(piece);
  nic.largest_message = std::min(kMostLanes * nic.largest_piece, kLargestMessage);
  return nic;
}

// NCCL gives each GPU its nearest NIC, and treats a PCI path that ends at the bus as farther away.
// So only the copy that is meant for the active GPU keeps the whole path.
Nic make_copy(Nic nic, int copy, int copies, const Host& host) {
  nic.name += fmt::format("-{}", copy);
  nic.guid = digest(fmt::format("{} {}", nic.guid, copy));
  const int meant = host.active_gpu * copies / std::max(host.gpu_count, copies);
  if (copy != meant) nic.pci_path.resize(nic.pci_path.rfind('/') + 1);
  return nic;
}

}  // namespace

std::vector<Adapter> make_adapters(std::span<const Offer> offers, const Host& host,
                                   const Settings& settings) {
  std::vector<Adapter> adapters;
  for (const Bundle& bundle : bundle_rails(offers, host, settings)) {
    const Nic nic = make_nic(bundle, offers, host, settings);
    // With GPUDirect there are no copies, since a shortened path would cost a GPU its direct route.
    const int copies = nic.gpu_memory.on() ? 1 : settings.copies;
    for (int copy = 0; copy < copies; ++copy) {
      adapters.push_back({copies == 1 ? nic : make_copy(nic, copy, copies, host), bundle.rails});
    }
  }
  return adapters;
}

}  // namespace weft::fabric
