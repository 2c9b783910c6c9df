#include "stand_in/stand_in.h"

#include <dlfcn.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>
#include <rdma/fi_tagged.h>

#include <cstdlib>
#include <cstring>
#include <thread>

#include "fabric/discovery/libfabric.h"

StandIn stand_in;

namespace {

constexpr size_t kLargestMessage = 1 << 20;
constexpr auto kStall = std::chrono::milliseconds(150);  // Longer than a close waits for a buffer.

template <class Function>
Function* real(Function& /*ours*/, const char* name) {
  static void* const kLibrary = dlopen("libfabric.so.1", RTLD_NOW | RTLD_LOCAL);
  return reinterpret_cast<Function*>(dlsym(kLibrary, name));
}

fi_info* loopback = nullptr;

// Each table of functions is copied once, and some of its entries are replaced.
template <class Table>
struct Patched {
  static void apply(Table*& table, void (*change)(Table&)) {
    static const bool kDone = (original = patched = *table, change(patched), true);
    if (kDone) table = &patched;
  }
  static inline Table original, patched;
};

bool is_busy() {
  static std::atomic<int> calls;
  return (++calls % 3 == 0 || stand_in.is_stuck) && ++stand_in.refusals > 0;
}

// `pass_on` is given the real table.
ssize_t filter_send(fid_ep* endpoint, size_t bytes, void* descriptor, uint64_t tag,
                    const auto& pass_on) {
  if (bytes > kLargestMessage || (bytes > 0 && descriptor == nullptr)) return -FI_EINVAL;
  if (is_busy()) return -FI_EAGAIN;
  if (tag != 0 && stand_in.loses_data) return ++stand_in.losses, 0;
  if (tag != 0 && bytes > 0) ++*static_cast<std::atomic<int>*>(endpoint->fid.context);
  return pass_on(Patched<fi_ops_tagged>::original);
}

ssize_t send(fid_ep* endpoint, const void* data, size_t bytes, void* descriptor, fi_addr_t peer,
             uint64_t tag, void* context) {
  return filter_send(endpoint, bytes, descriptor, tag, [&](const fi_ops_tagged& table) {
    return table.send(endpoint, data, bytes, nullptr, peer, tag, context);
  });
}

ssize_t send_with_data(fid_ep* endpoint, const void* data, size_t bytes, void* descriptor,
                       uint64_t extra, fi_addr_t peer, uint64_t tag, void* context) {
  return filter_send(endpoint, bytes, descriptor, tag, [&](const fi_ops_tagged& table) {
    return table.senddata(endpoint, data, bytes, nullptr, extra, peer, tag, context);
  });
}

ssize_t receive(fid_ep* endpoint, void* data, size_t bytes, void* descriptor, fi_addr_t peer,
                uint64_t tag, uint64_t ignored, void* context) {
  if (bytes > kLargestMessage || (bytes > 0 && descriptor == nullptr)) return -FI_EINVAL;
  if (is_busy()) return -FI_EAGAIN;
  if (tag != 0) ++stand_in.receives;
  return Patched<fi_ops_tagged>::original.recv(endpoint, data, bytes, nullptr, peer, tag, ignored,
                                               context);
}

ssize_t read(fid_ep* endpoint, void* data, size_t bytes, void* descriptor, fi_addr_t peer,
             uint64_t address, uint64_t key, void* context) {
  if (descriptor == nullptr) return -FI_EINVAL;
  const ssize_t status = Patched<fi_ops_rma>::original.read(endpoint, data, bytes, nullptr, peer,
                                                            address, key, context);
  stand_in.reads += status == 0 ? 1 : 0;
  return status;
}

int register_region(fid* domain, const fi_mr_attr* given, uint64_t flags, fid_mr** region) {
  if (stand_in.has_no_memory) return -FI_ENOMEM;
  weft::fabric::Roomy<fi_mr_attr> attributes{*given};
  iovec range{};
  if ((flags & weft::fabric::kRegisterDmaBuf) != 0) {
    const auto& file = *reinterpret_cast<const weft::fabric::DmaBuf*>(given->mr_iov);
    range = {static_cast<char*>(file.base) + file.offset, file.bytes};
    attributes.mr_iov = &range;
    ++stand_in.dma_buf_registrations;
  }
  ++stand_in.registrations;
  stand_in.gpu_registrations += given->iface == FI_HMEM_CUDA ? 1 : 0;
  attributes.iface = FI_HMEM_SYSTEM;
  const int status = Patched<fi_ops_mr>::original.regattr(domain, &attributes, 0, region);
  if (status == 0 && (*region)->mem_desc == nullptr) (*region)->mem_desc = *region;
  return status;
}

std::atomic<bool> owes_stall;

ssize_t cancel(fid* endpoint, void* context) {
  owes_stall = stand_in.stalls_after_cancel.load();
  return Patched<fi_ops_ep>::original.cancel(endpoint, context);
}

ssize_t read_completions(fid_cq* queue, void* entries, size_t count) {
  if (stand_in.blames_itself) return -FI_EAVAIL;
  if (!owes_stall.exchange(false)) return Patched<fi_ops_cq>::original.read(queue, entries, count);
  std::this_thread::sleep_for(kStall);
  return -FI_EAGAIN;
}

ssize_t read_error(fid_cq* queue, fi_cq_err_entry* entry, uint64_t flags) {
  if (!stand_in.blames_itself.exchange(false)) {
    return Patched<fi_ops_cq>::original.readerr(queue, entry, flags);
  }
  *entry = {.op_context = &stand_in.own_buffer, .err = FI_ENOTCONN};
  return 1;
}

int open_queue(fid_domain* domain, fi_cq_attr* attributes, fid_cq** made, void* context) {
  const int status = Patched<fi_ops_domain>::original.cq_open(domain, attributes, made, context);
  if (status != 0) return status;
  Patched<fi_ops_cq>::apply((*made)->ops, [](auto& table) {
    table.read = read_completions;
    table.readerr = read_error;
  });
  return 0;
}

int close_endpoint(fid* endpoint) {
  if (stand_in.closes_slowly) std::this_thread::sleep_for(kStall);
  const int status = Patched<fi_ops>::original.close(endpoint);
  ++stand_in.closed_endpoints;
  return status;
}

int open_endpoint(fid_domain* domain, fi_info* info, fid_ep** made, void* /*context*/) {
  void* sends = &stand_in.sends[std::strcmp(info->domain_attr->name, "fake0") == 0 ? 0 : 1];
  const int status = Patched<fi_ops_domain>::original.endpoint(domain, loopback, made, sends);
  if (status != 0) return status;
  Patched<fi_ops>::apply((*made)->fid.ops, [](fi_ops& table) { table.close = close_endpoint; });
  Patched<fi_ops_ep>::apply((*made)->ops, [](fi_ops_ep& table) {
    table.cancel = cancel;
    table.setopt = [](fid*, int, int option, const void*, size_t) {
      return option == weft::fabric::kOptionCudaApiPermitted ? 0 : -FI_ENOPROTOOPT;
    };
  });
  Patched<fi_ops_tagged>::apply((*made)->tagged, [](fi_ops_tagged& table) {
    table.send = send;
    table.senddata = send_with_data;
    table.recv = receive;
  });
  Patched<fi_ops_rma>::apply((*made)->rma, [](fi_ops_rma& table) { table.read = read; });
  return 0;
}

int open_domain(fid_fabric* fabric, fi_info* /*info*/, fid_domain** made, void* context) {
  const int status = Patched<fi_ops_fabric>::original.domain(fabric, loopback, made, context);
  if (status != 0) return status;
  Patched<fi_ops_domain>::apply((*made)->ops, [](auto& table) {
    table.endpoint = open_endpoint;
    table.cq_open = open_queue;
  });
  Patched<fi_ops_mr>::apply((*made)->mr, [](auto& table) { table.regattr = register_region; });
  return 0;
}

void rename(char*& text, const char* name) {
  std::free(text);
  text = strdup(name);
}

}  // namespace

extern "C" {

uint32_t fi_version() { return FI_VERSION(1, 20); }
fi_info* fi_dupinfo(const fi_info* info) { return real(fi_dupinfo, "fi_dupinfo")(info); }
void fi_freeinfo(fi_info* info) { real(fi_freeinfo, "fi_freeinfo")(info); }
const char* fi_strerror(int error) { return real(fi_strerror, "fi_strerror")(error); }

int fi_getinfo(uint32_t /*version*/, const char* /*node*/, const char* /*service*/,
               uint64_t /*flags*/, const fi_info* hints, fi_info** list) {
  if (loopback == nullptr) {
    fi_info* wanted = real(fi_dupinfo, "fi_dupinfo")(hints);
    wanted->caps = FI_TAGGED | FI_RMA;
    rename(wanted->fabric_attr->prov_name, "tcp");
    const int status = real(fi_getinfo, "fi_getinfo")(FI_VERSION(1, 17), "127.0.0.1", nullptr,
                                                      FI_SOURCE, wanted, &loopback);
    real(fi_freeinfo, "fi_freeinfo")(wanted);
    if (status != 0) return status;
  }
  for (const char* name : {"fake0", "fake1"}) {
    fi_info* link = *list = real(fi_dupinfo, "fi_dupinfo")(loopback);
    rename(link->fabric_attr->prov_name, "verbs");
    rename(link->domain_attr->name, name);
    link->caps = hints->caps;
    link->domain_attr->mr_mode |= FI_MR_LOCAL | FI_MR_HMEM;
    link->ep_attr->max_msg_size = kLargestMessage;
    list = &link->next;
  }
  return 0;
}

int fi_fabric(fi_fabric_attr* /*attributes*/, fid_fabric** made, void* context) {
  const int status = real(fi_fabric, "fi_fabric")(loopback->fabric_attr, made, context);
  if (status != 0) return status;
  Patched<fi_ops_fabric>::apply((*made)->ops, [](auto& table) { table.domain = open_domain; });
  return 0;
}

int cuInit(unsigned /*flags*/) { return 0; }
int cuDeviceGetCount(int* count) { return *count = 1, 0; }
int cuDeviceGetAttribute(int* value, int /*attribute*/, int /*device*/) { return *value = 1, 0; }
}
