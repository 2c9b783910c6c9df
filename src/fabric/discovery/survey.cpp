#include "fabric/discovery/survey.h"

#include <rdma/fi_errno.h>

#include <cstring>

#include "core/error.h"
#include "fabric/discovery/host.h"
#include "fabric/discovery/quirks.h"

namespace weft::fabric {
namespace {

constexpr uint64_t kHostCaps = FI_TAGGED | FI_SEND | FI_RECV;
constexpr uint64_t kGpuCaps = kHostCaps | FI_HMEM | FI_RMA | FI_READ | FI_REMOTE_READ;

// Lists the providers that can carry the plugin's messages, or returns null.
Owned<fi_info> query(uint64_t caps) {
  const Libfabric& library = libfabric();
  const Owned<fi_info> hints(library.dupinfo(nullptr));
  if (!hints) throw std::bad_alloc();
  hints->caps = caps;
  hints->mode = FI_CONTEXT | FI_CONTEXT2;
  hints->ep_attr->type = FI_EP_RDM;
  hints->tx_attr->msg_order = hints->rx_attr->msg_order = FI_ORDER_SAS;
  hints->domain_attr->cq_data_size = sizeof(uint32_t);
  hints->domain_attr->threading = FI_THREAD_SAFE;
  hints->domain_attr->mr_mode = FI_MR_LOCAL | FI_MR_HMEM | FI_MR_ENDPOINT | FI_MR_VIRT_ADDR |
                                FI_MR_ALLOCATED | FI_MR_PROV_KEY;
  fi_info* found = nullptr;
  const int status = library.getinfo(FI_VERSION(library.api.major, library.api.minor), nullptr,
                                     nullptr, 0, hints.get(), &found);
  if (status != -FI_ENODATA) check(status, "listing the NICs");
  return Owned<fi_info>(found);
}

fi_info* find_twin(const fi_info& info, fi_info* list) {
  for (; list != nullptr; list = list->next) {
    if (std::strcmp(list->fabric_attr->prov_name, info.fabric_attr->prov_name) == 0 &&
        std::strcmp(list->domain_attr->name, info.domain_attr->name) == 0 &&
        list->addr_format == info.addr_format) {
      break;
    }
  }
  return list;
}

// These go last: an interface's first IPv6 address may reach only its own link.
bool is_ipv6_socket(const fi_info& info) {
  return quirks_of(info.fabric_attr->prov_name).uses_sockets && info.addr_format == FI_SOCKADDR_IN6;
}

bool spares_cuda(fi_info& info) {
  try {
    return Endpoint(Domain(info)).spares_cuda;
  } catch (const Error&) {
    return false;  // A link that won't open must not hide the others.
  }
}

Offer make_offer(const fi_info& info) {
  const auto text = [](const char* given) { return given != nullptr ? given : ""; };
  Offer offer = {.provider = info.fabric_attr->prov_name,
                 .domain = info.domain_attr->name,
                 .api = libfabric().api,
                 .largest_message = info.ep_attr->max_msg_size,
                 .key_bytes = static_cast<int>(info.domain_attr->mr_key_size),
                 .registers_by_endpoint = (info.domain_attr->mr_mode & FI_MR_ENDPOINT) != 0};
  const fid_nic nic = info.nic != nullptr ? *info.nic : fid_nic{};
  if (nic.device_attr != nullptr) {
    offer.device_name = text(nic.device_attr->name);
    offer.device_id = text(nic.device_attr->device_id);
  }
  if (nic.link_attr != nullptr) {
    offer.link_bps = nic.link_attr->speed;
    offer.link_is_down = nic.link_attr->state == FI_LINK_DOWN;
  }
  std::string pci_address;
  if (nic.bus_attr != nullptr && nic.bus_attr->bus_type == FI_BUS_PCI) {
    const fi_pci_attr& pci = nic.bus_attr->attr.pci;
    pci_address = fmt::format("{:04x}:{:02x}:{:02x}.{:x}", pci.domain_id, pci.bus_id, pci.device_id,
                              pci.function_id);
  }
  complete_from_sysfs(offer, pci_address);
  return offer;
}

}  // namespace

Survey::Survey() : settings_(Settings::from_environment()), host_(read_host()) {
  const Owned<fi_info> plain = query(kHostCaps);
  const Owned<fi_info> for_gpus = settings_.gpu_memory ? query(kGpuCaps) : nullptr;
  for (const bool later : {false, true}) {
    for (fi_info* info = plain.get(); info != nullptr; info = info->next) {
      if (is_ipv6_socket(*info) != later) continue;
      Offer& offer = offers_.emplace_back(make_offer(*info));
      fi_info* twin = find_twin(*info, for_gpus.get());
      offer.has_hmem = twin != nullptr && !quirks_of(offer.provider).copies_by_cpu;
      offer.spares_cuda = offer.has_hmem && spares_cuda(*twin);
      infos_.emplace_back(libfabric().dupinfo(offer.spares_cuda ? twin : info));
      if (!infos_.back()) throw std::bad_alloc();
    }
  }
}

std::vector<Adapter> Survey::adapters() const {
  Host host = host_;
  if (settings_.copies > 1 || std::ranges::any_of(offers_, &Offer::spares_cuda)) ask_cuda(host);
  std::vector<Adapter> adapters = make_adapters(offers_, host, settings_);
  if (offers_.empty()) {
    fail("libfabric has no provider with reliable tagged messages. Check FI_PROVIDER and fi_info.");
  }
  if (adapters.empty()) {
    fail("no link that is up matches {}. libfabric has {} through {}, for one.",
         settings_.interfaces.empty() ? "NCCL_SOCKET_IFNAME=" + settings_.socket_interfaces
                                      : "WEFT_NET_INTERFACES=" + settings_.interfaces,
         offers_[0].domain, offers_[0].provider);
  }
  return adapters;
}

}  // namespace weft::fabric
