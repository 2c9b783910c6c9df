#pragma once

#include <set>

#include "fabric/net/connection.h"

namespace weft::fabric {

class Listener {
 public:
  explicit Listener(std::shared_ptr<Port> port);
  ~Listener();

  const Handle& handle() const { return handle_; }
  // Null until a peer has connected.
  std::unique_ptr<Connection> accept();

 private:
  std::shared_ptr<Port> port_;
  Handle handle_;
  std::optional<int64_t> waiting_since_;
};

// Identifies the communicator that owns a port, so that aborting one communicator harms no other.
using Owner = const void*;

// This process's NICs, and what is open on them.
class Network {
 public:
  // The first call that succeeds surveys the machine.
  static Network& get();

  int device_count() const { return std::ssize(adapters_); }
  nccl::PropertiesV9 properties(int device);
  std::unique_ptr<Listener> listen(Owner owner, int device);
  // Null until the listener has answered: call again with the same handle.
  std::unique_ptr<Connection> connect(Owner owner, int device, const void* handle);
  // Drops the connections that were never completed.
  void forget(Owner owner);

 private:
  Network();
  void check_index(int device) const;
  std::shared_ptr<Port> port_for(Owner owner, int device);

  const Survey survey_;
  const std::vector<Adapter> adapters_;

  std::mutex mutex_;
  std::set<std::string> texts_;  // NCCL keeps pointers to these.
  std::map<int, std::weak_ptr<Device>> shared_devices_;
  std::map<std::pair<Owner, int>, std::weak_ptr<Port>> ports_;
  std::map<std::tuple<Owner, int, uint64_t>, std::unique_ptr<Connection>> dialing_;  // By token.
};

// NCCL before v11 names no communicator, but gives each a thread for its connections.
Owner this_thread_as_owner();

}  // namespace weft::fabric
