#include "fabric/net/network.h"

#include <strings.h>

#include <cstring>

#include "fabric/discovery/quirks.h"

namespace weft::fabric {
namespace {

// Before it connects, a rank may be waiting for a third one, and it can't be pinged yet.
constexpr int kTimeoutsToArrive = 10;
constexpr int kMostConnections = 65536;

// With LL and LL128, the GPU takes a flag as proof that the bytes before it have arrived.
void forbid_ll_protocols(const Nic& nic) {
  setenv("NCCL_PROTO", "Simple", 0);
  const char* chosen = std::getenv("NCCL_PROTO");
  if (strcasecmp(chosen, "Simple") == 0) {
    nccl::inform(nccl::kLogInit | nccl::kLogNet,
                 fmt::format("NCCL_PROTO is Simple: {}", nic.ll_protocols.why_off));
  } else {
    nccl::warn(
        fmt::format("NCCL_PROTO is {}, but LL and LL128 can give wrong values: {}. Unset it.",
                    chosen, nic.ll_protocols.why_off));
  }
}

}  // namespace

Owner this_thread_as_owner() {
  static thread_local const char kMark = 0;
  return &kMark;
}

Listener::Listener(std::shared_ptr<Port> port) : port_(std::move(port)), handle_(port_->listen()) {}

Listener::~Listener() { port_->stop_listening(handle_.token); }

std::unique_ptr<Connection> Listener::accept() {
  if (std::shared_ptr<Link> link = port_->accept(handle_.token)) {
    waiting_since_.reset();
    return std::make_unique<Connection>(port_, std::move(link), false);
  }
  if (!waiting_since_) waiting_since_ = port_->now();
  const int64_t limit = kTimeoutsToArrive * port_->timeout();
  if (port_->now() - *waiting_since_ <= limit) return nullptr;
  throw nccl::RemoteError(fmt::format("no peer connected in {:g} s ({} times WEFT_NET_TIMEOUT).",
                                      Port::seconds_in(limit), kTimeoutsToArrive));
}

Network& Network::get() {
  static auto* const kNetwork = new Network;  // Never destroyed: NCCL's threads may outlive main.
  return *kNetwork;
}

Network::Network() : adapters_(survey_.adapters()) {
  for (const auto& [nic, offers] : adapters_) {
    nccl::inform(
        nccl::kLogInit | nccl::kLogNet,
        fmt::format("using {} through {}; rails: {}, connections on each: {}, GPU memory {}",
                    nic.name, nic.provider, nic.rails.size(), nic.connections,
                    nic.gpu_memory.on() ? "on" : "off: " + nic.gpu_memory.why_off));
  }
  const auto unsafe = std::ranges::find_if(
      adapters_, [](const Adapter& adapter) { return !adapter.nic.ll_protocols.on(); });
  if (unsafe != adapters_.end()) forbid_ll_protocols(unsafe->nic);
}

void Network::check_index(int device) const {
  if (device >= 0 && device < device_count()) return;
  refuse("there is no NIC {}: this host has {}.", device, device_count());
}

nccl::PropertiesV9 Network::properties(int device) {
  check_index(device);
  const Nic nic = survey_.adapters()[device].nic;  // Computed again, for this thread's GPU.
  const std::lock_guard lock(mutex_);
  const auto keep = [&](const std::string& text) { return texts_.insert(text).first->c_str(); };
  return {.name = keep(nic.name),
          .pci_path = nic.pci_path.empty() ? nullptr : keep(nic.pci_path),
          .guid = nic.guid,
          .memory_kinds = nccl::kHostMemory | (nic.gpu_memory.on() ? nccl::kGpuMemory : 0) |
                          (nic.dma_buf.on() ? nccl::kDmaBuf : 0),
          .registration_is_global = nic.global_registration.on(),
          .speed_mbps = static_cast<int>(nic.speed_mbps),
          .port = 1,
          .latency_us = static_cast<float>(nic.latency_us),
          .most_connections = kMostConnections,
          .most_grouped_receives = 1,
          .part_count = 1,
          .parts = {device},
          .largest_transfer = static_cast<size_t>(nic.largest_message),
          .largest_collective = static_cast<size_t>(nic.largest_message)};
}

std::shared_ptr<Port> Network::port_for(Owner owner, int device) {
  check_index(device);
  const Settings& settings = survey_.settings();
  std::erase_if(ports_, [](const auto& entry) { return entry.second.expired(); });
  auto& known = ports_[{settings.domain_per_thread ? this_thread_as_owner() : owner, device}];
  std::shared_ptr<Port> port = known.lock();
  if (port && !port->is_shut()) return port;

  const Adapter& adapter = adapters_[device];
  std::shared_ptr<Device> opened = shared_devices_[device].lock();
  if (!opened) opened = std::make_shared<Device>(survey_, adapter);
  // Ports share domains in order to share registrations. Sockets need none, and tcp's endpoints in
  // one domain would take each other's early notes.
  if (adapter.nic.global_registration.on() && !quirks_of(adapter.nic.provider).uses_sockets) {
    shared_devices_[device] = opened;
  }
  known = port = std::make_shared<Port>(opened, settings.timeout_seconds);
  return port;
}

std::unique_ptr<Listener> Network::listen(Owner owner, int device) {
  const std::lock_guard lock(mutex_);
  return std::make_unique<Listener>(port_for(owner, device));
}

std::unique_ptr<Connection> Network::connect(Owner owner, int device, const void* handle) {
  Handle given;
  std::memcpy(&given, handle, sizeof given);
  if (given.seal != seal_of(given)) {
    refuse("a peer's handle is malformed. Every rank needs the same release of the plugin.");
  }
  const std::lock_guard lock(mutex_);
  const std::tuple key(owner, device, given.token);
  std::unique_ptr<Connection> connection;
  if (auto begun = dialing_.extract(key)) {
    connection = std::move(begun.mapped());
  } else {
    const std::shared_ptr<Port> port = port_for(owner, device);
    connection = std::make_unique<Connection>(port, port->dial(given), true);
  }
  if (connection->is_open()) return connection;
  dialing_[key] = std::move(connection);
  return nullptr;
}

void Network::forget(Owner owner) {
  const std::lock_guard lock(mutex_);
  std::erase_if(dialing_, [&](const auto& entry) { return std::get<0>(entry.first) == owner; });
}

}  // namespace weft::fabric
