// The entry points of libnccl-net-weft.so: v11 in terms of Network, and the earlier versions in
// terms of v11.

#include <climits>
#include <cstring>

#include "fabric/net/network.h"

namespace weft::fabric {
namespace {

using nccl::guarded;

template <class T>
T& as(void* object) {
  if (object == nullptr) refuse("NCCL passed a null pointer.");
  return *static_cast<T*>(object);
}

void require_one(int count) {
  if (count != 1) refuse("{} receives were grouped, and this plugin takes one at a time.", count);
}

namespace v11 {

void init(void** context, uint64_t /*communicator*/, void* /*config*/, nccl::Logger logger,
          void* /*profile*/) {
  *context = nullptr;  // finalize gets it even if this fails.
  nccl::logger = logger;
  Network::get();
  // The context is a number and not a pointer, so that it stays harmless when a communicator shares
  // it and outlives its parent.
  static std::atomic<uintptr_t> count;
  *context = std::bit_cast<void*>(++count);
}

void finalize(void* context) {
  if (context != nullptr) Network::get().forget(context);
}

void devices(int* count) { *count = Network::get().device_count(); }

void properties(int device, nccl::PropertiesV11* out) {
  *out = {.v9 = Network::get().properties(device), .most_joined_requests = 1};
}

void listen(Owner owner, int device, void* handle, void** listener) {
  auto& room = as<std::array<char, nccl::kHandleBytes>>(handle);
  std::unique_ptr<Listener> made = Network::get().listen(owner, device);
  room.fill(0);
  std::memcpy(room.data(), &made->handle(), sizeof(Handle));
  *listener = made.release();
}

void connect(Owner owner, int device, void* handle, void** connection, void** /*offload*/) {
  *connection = nullptr;
  *connection = Network::get().connect(owner, device, &as<char>(handle)).release();
}

void accept(void* listener, void** connection, void** /*offload*/) {
  *connection = nullptr;
  *connection = as<Listener>(listener).accept().release();
}

void register_dma_buf(void* connection, void* data, size_t bytes, int kind, uint64_t offset,
                      int descriptor, void** memory) {
  if (kind != nccl::kHostMemory && kind != nccl::kGpuMemory)
    refuse("{} is no kind of memory.", kind);
  const Buffer buffer = {static_cast<char*>(data), bytes, kind == nccl::kGpuMemory, descriptor,
                         offset};
  *memory = as<Connection>(connection).register_buffer(buffer).release();
}

void register_memory(void* connection, void* data, size_t bytes, int kind, void** memory) {
  register_dma_buf(connection, data, bytes, kind, 0, -1, memory);
}

void deregister(void* connection, void* memory) {
  as<Connection>(connection).deregister(std::unique_ptr<Memory>(static_cast<Memory*>(memory)));
}

// NCCL's tags only tell the parts of a grouped receive apart.
void send(void* connection, void* data, size_t bytes, int /*tag*/, void* memory, void* /*profile*/,
          void** request) {
  *request = as<Connection>(connection).send(data, bytes, static_cast<Memory*>(memory));
}

void receive(void* connection, int count, void** data, size_t* bytes, int* /*tags*/, void** memory,
             void** /*profile*/, void** request) {
  require_one(count);
  *request = as<Connection>(connection).receive(*data, *bytes, static_cast<Memory*>(*memory));
}

void flush(void* connection, int count, void** data, int* bytes, void** memory, void** request) {
  require_one(count);
  *request = as<Connection>(connection).flush(*data, *bytes, static_cast<Memory*>(*memory));
}

void test(void* request, int* done, int* bytes) {
  *done = 0;
  auto& tested = as<Request>(request);
  const std::optional<size_t> moved = tested.connection->test(tested);
  if (!moved) return;
  *done = 1;
  if (bytes != nullptr) *bytes = std::min<size_t>(*moved, INT_MAX);  // NCCL's field is an int.
}

template <class T>
void close(void* object) {
  delete static_cast<T*>(object);
}

void set_attributes(void* /*context*/, void* /*hints*/) {}

}  // namespace v11

namespace v10 {

void init(nccl::Logger logger, void* /*profile*/) {
  nccl::logger = logger;
  Network::get();
}

void properties(int device, nccl::PropertiesV9* out) { *out = Network::get().properties(device); }

void listen(int device, void* handle, void** listener) {
  v11::listen(this_thread_as_owner(), device, handle, listener);
}

void connect(int device, void* /*config*/, void* handle, void** connection, void** offload) {
  v11::connect(this_thread_as_owner(), device, handle, connection, offload);
}

}  // namespace v10

namespace v9 {

void init(nccl::Logger logger) { v10::init(logger, nullptr); }

void connect(int device, void* handle, void** connection, void** offload) {
  v10::connect(device, nullptr, handle, connection, offload);
}

void send(void* connection, void* data, size_t bytes, int tag, void* memory, void** request) {
  v11::send(connection, data, bytes, tag, memory, nullptr, request);
}

void receive(void* connection, int count, void** data, size_t* bytes, int* tags, void** memory,
             void** request) {
  v11::receive(connection, count, data, bytes, tags, memory, nullptr, request);
}

}  // namespace v9

namespace v8 {

size_t widen(int bytes) {
  if (bytes < 0) refuse("a message has {} bytes.", bytes);
  return bytes;
}

void properties(int device, nccl::PropertiesV8* out) {
  const nccl::PropertiesV9 p = Network::get().properties(device);
  *out = {p.name,       p.pci_path, p.guid,       p.memory_kinds,     p.registration_is_global,
          p.speed_mbps, p.port,     p.latency_us, p.most_connections, p.most_grouped_receives};
}

void send(void* connection, void* data, int bytes, int tag, void* memory, void** request) {
  v9::send(connection, data, widen(bytes), tag, memory, request);
}

void receive(void* connection, int count, void** data, int* bytes, int* tags, void** memory,
             void** request) {
  size_t room = widen(*bytes);
  v9::receive(connection, count, data, &room, tags, memory, request);
}

}  // namespace v8

constexpr nccl::MemoryCalls kMemoryCalls = {
    guarded<v11::register_memory>, guarded<v11::register_dma_buf>, guarded<v11::deregister>};
constexpr nccl::FinishingCalls kFinishingCalls = {
    guarded<v11::flush>, guarded<v11::test>, guarded<v11::close<Connection>>,
    guarded<v11::close<Connection>>, guarded<v11::close<Listener>>};

}  // namespace

WEFT_PLUGIN const nccl::NetV11 ncclNetPlugin_v11 = {
    .name = nccl::kPluginName,
    .init = guarded<v11::init>,
    .devices = guarded<v11::devices>,
    .properties = guarded<v11::properties>,
    .listen = guarded<v11::listen>,
    .connect = guarded<v11::connect>,
    .accept = guarded<v11::accept>,
    .memory = kMemoryCalls,
    .send = guarded<v11::send>,
    .receive = guarded<v11::receive>,
    .finishing = kFinishingCalls,
    .finalize = guarded<v11::finalize>,
    .set_attributes = guarded<v11::set_attributes>,
};

WEFT_PLUGIN const nccl::NetV10 ncclNetPlugin_v10 = {
    nccl::kPluginName,    guarded<v10::init>,    guarded<v11::devices>, guarded<v10::properties>,
    guarded<v10::listen>, guarded<v10::connect>, guarded<v11::accept>,  kMemoryCalls,
    guarded<v11::send>,   guarded<v11::receive>, kFinishingCalls};

WEFT_PLUGIN const nccl::NetV9 ncclNetPlugin_v9 = {
    nccl::kPluginName,    guarded<v9::init>,    guarded<v11::devices>, guarded<v10::properties>,
    guarded<v10::listen>, guarded<v9::connect>, guarded<v11::accept>,  kMemoryCalls,
    guarded<v9::send>,    guarded<v9::receive>, kFinishingCalls};

WEFT_PLUGIN const nccl::NetV8 ncclNetPlugin_v8 = {
    nccl::kPluginName,    guarded<v9::init>,    guarded<v11::devices>, guarded<v8::properties>,
    guarded<v10::listen>, guarded<v9::connect>, guarded<v11::accept>,  kMemoryCalls,
    guarded<v8::send>,    guarded<v8::receive>, kFinishingCalls};

}  // namespace weft::fabric
