#pragma once

// NCCL's network interface, from v8 (NCCL 2.20) to v11 (2.28), field for field.

#include <cstddef>
#include <cstdint>

#include "fabric/nccl.h"

namespace weft::nccl {

constexpr size_t kHandleBytes = 128;
constexpr int kRequestsInFlight = 32;                        // On each connection.
constexpr int kHostMemory = 1, kGpuMemory = 2, kDmaBuf = 4;  // Bits of `memory_kinds`.

struct PropertiesV8 {
  const char* name;
  const char* pci_path;
  uint64_t guid;
  int memory_kinds;
  int registration_is_global;
  int speed_mbps;
  int port;
  float latency_us;
  int most_connections;
  int most_grouped_receives;
  int offload_kind;
  int offload_version;
};

// v10's are the same.
struct PropertiesV9 {
  const char* name;
  const char* pci_path;
  uint64_t guid;
  int memory_kinds;
  int registration_is_global;
  int always_flush;
  int speed_mbps;
  int port;
  float latency_us;
  int most_connections;
  int most_grouped_receives;
  int offload_kind;
  int offload_version;
  int part_count;  // The devices that a virtual one is made of.
  int parts[4];
  size_t largest_transfer;
  size_t largest_collective;
};

struct PropertiesV11 {
  PropertiesV9 v9;
  int most_joined_requests;
};

static_assert(sizeof(PropertiesV8) == 64 && sizeof(PropertiesV9) == 104 &&
              sizeof(PropertiesV11) == 112);

// The groups of functions that are the same in every version. `offload`, `profile` and `config` are
// for features that this plugin doesn't offer.
struct MemoryCalls {
  Result (*register_memory)(void* connection, void* data, size_t bytes, int kind, void** memory);
  Result (*register_dma_buf)(void* connection, void* data, size_t bytes, int kind, uint64_t offset,
                             int descriptor, void** memory);
  Result (*deregister)(void* connection, void* memory);
};

struct FinishingCalls {
  Result (*flush)(void* connection, int count, void** data, int* bytes, void** memory,
                  void** request);
  Result (*test)(void* request, int* done, int* bytes);
  Result (*close_send)(void* connection);
  Result (*close_receive)(void* connection);
  Result (*close_listener)(void* listener);
  void* offload_calls[2];
};

struct NetV8 {
  const char* name;
  Result (*init)(Logger);
  Result (*devices)(int* count);
  Result (*properties)(int device, PropertiesV8*);
  Result (*listen)(int device, void* handle, void** listener);
  Result (*connect)(int device, void* handle, void** connection, void** offload);
  Result (*accept)(void* listener, void** connection, void** offload);
  MemoryCalls memory;
  Result (*send)(void* connection, void* data, int bytes, int tag, void* memory, void** request);
  Result (*receive)(void* connection, int count, void** data, int* bytes, int* tags, void** memory,
                    void** request);
  FinishingCalls finishing;
};

struct NetV9 {
  const char* name;
  Result (*init)(Logger);
  Result (*devices)(int* count);
  Result (*properties)(int device, PropertiesV9*);
  Result (*listen)(int device, void* handle, void** listener);
  Result (*connect)(int device, void* handle, void** connection, void** offload);
  Result (*accept)(void* listener, void** connection, void** offload);
  MemoryCalls memory;
  Result (*send)(void* connection, void* data, size_t bytes, int tag, void* memory, void** request);
  Result (*receive)(void* connection, int count, void** data, size_t* bytes, int* tags,
                    void** memory, void** request);
  FinishingCalls finishing;
  void* make_virtual_device;
};

struct NetV10 {
  const char* name;
  Result (*init)(Logger, void* profile);
  Result (*devices)(int* count);
  Result (*properties)(int device, PropertiesV9*);
  Result (*listen)(int device, void* handle, void** listener);
  Result (*connect)(int device, void* config, void* handle, void** connection, void** offload);
  Result (*accept)(void* listener, void** connection, void** offload);
  MemoryCalls memory;
  Result (*send)(void* connection, void* data, size_t bytes, int tag, void* memory, void* profile,
                 void** request);
  Result (*receive)(void* connection, int count, void** data, size_t* bytes, int* tags,
                    void** memory, void** profile, void** request);
  FinishingCalls finishing;
  void* make_virtual_device;
};

struct NetV11 {
  const char* name;
  Result (*init)(void** context, uint64_t communicator, void* config, Logger, void* profile);
  Result (*devices)(int* count);
  Result (*properties)(int device, PropertiesV11*);
  Result (*listen)(void* context, int device, void* handle, void** listener);
  Result (*connect)(void* context, int device, void* handle, void** connection, void** offload);
  Result (*accept)(void* listener, void** connection, void** offload);
  MemoryCalls memory;
  decltype(NetV10::send) send;
  decltype(NetV10::receive) receive;
  FinishingCalls finishing;
  void* make_virtual_device;
  Result (*finalize)(void* context);
  Result (*set_attributes)(void* context, void* attributes);
};

static_assert(sizeof(NetV8) == 19 * sizeof(void*) && sizeof(NetV9) == 20 * sizeof(void*) &&
              sizeof(NetV10) == 20 * sizeof(void*) && sizeof(NetV11) == 22 * sizeof(void*));

}  // namespace weft::nccl
