#pragma once

#include "fabric/net/port.h"

namespace weft::fabric {

class Connection;

// What NCCL holds for each registration. Several may share a region.
struct Memory {
  std::shared_ptr<Port> port;  // Keeps the domains alive for as long as the region.
  std::shared_ptr<const Region> region;
};

struct Request {
  enum class Kind { kIdle, kSend, kReceive, kFlush };

  std::span<Operation> operations() { return std::span(pieces).first(piece_count); }

  Connection* connection = nullptr;
  Kind kind = Kind::kIdle;
  bool has_all_pieces = false;  // A receive has only its head until that has come.
  uint64_t number = 0;          // The message's sequence number on its connection.
  char* data = nullptr;
  size_t bytes = 0;
  const Memory* memory = nullptr;
  int piece_count = 0;
  std::array<Operation, 1 + kMostLanes> pieces;  // The head, then the stripes.
};

// One direction between two processes. Its messages are matched in order. After any failure, the
// only valid calls are to deregister and close.
class Connection {
 public:
  Connection(std::shared_ptr<Port> port, std::shared_ptr<Link> link, bool sends);
  ~Connection();

  // Whether the listener has answered.
  bool is_open();

  std::unique_ptr<Memory> register_buffer(const Buffer& buffer);
  // Makes sure that the provider no longer uses the memory.
  void deregister(std::unique_ptr<Memory> memory);

  // Null while 32 messages are in flight.
  Request* send(void* data, size_t bytes, const Memory* memory);
  Request* receive(void* data, size_t room, const Memory* memory);
  // Null where there is nothing to flush.
  Request* flush(void* data, size_t bytes, const Memory* memory);
  // Once the request has finished, frees it and returns the bytes that were moved.
  std::optional<size_t> test(Request& request);

 private:
  Request& start(Request::Kind kind, void* data, size_t bytes, const Memory* memory);
  void submit(Request& request, int lane, size_t offset, size_t bytes,
              std::optional<uint32_t> completion_data = {});
  size_t stripe_for(size_t bytes) const;
  void submit_stripes(Request& request, size_t bytes);
  void read_heads();
  void watch(const Request& waiting);
  void abandon();
  [[noreturn]] void lose(std::string_view what);

  // The receiver's number is in every tag. It also picks the rail of heads and small messages.
  uint32_t tag_id() const { return sends_ ? link_->peer_id : link_->id; }
  int home_lane() const { return tag_id() % link_->rails; }

  const std::shared_ptr<Port> port_;
  const std::shared_ptr<Link> link_;
  const bool sends_;

  SpinLock mutex_;  // NCCL deregisters on one thread while it sends on another.
  std::deque<Request> requests_;
  std::vector<Request*> idle_;
  std::deque<Request*> headless_;        // Receives whose heads are still to be read, oldest first.
  uint64_t started_ = 0, finished_ = 0;  // Counts of messages.
  int64_t looked_at_, silence_ = 0;      // In the port's ticks.
  std::string failure_;
  std::array<char, kMostLanes> flushed_{};  // Where a flush's reads land.
  std::shared_ptr<const Region> flushed_region_;
};

}  // namespace weft::fabric
