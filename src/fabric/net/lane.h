#pragma once

#include <atomic>
#include <condition_variable>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <vector>

#include "fabric/net/spin_lock.h"
#include "fabric/net/wire.h"

namespace weft::fabric {

class Lane;

// Memory to be registered.
struct Buffer {
  char* data;
  size_t bytes;
  bool on_gpu = false;
  int dma_buf = -1;  // A file descriptor, and where in it `data` lies.
  uint64_t dma_buf_offset = 0;
};

// One call to the provider.
struct Transfer {
  enum class Kind { kSend, kReceive, kRead };

  Kind kind;
  void* data;
  size_t bytes;  // After a receive, the number of bytes received.
  void* descriptor;
  fi_addr_t peer = FI_ADDR_UNSPEC;
  uint64_t tag = 0;
  std::optional<uint32_t> completion_data;  // Carried from a send to its receive.
  uint64_t remote_address = 0;              // Set for a read.
  uint64_t remote_key = 0;
};

// While an operation is pending, the lane owns it, and it must not be read, moved or freed.
struct Operation {
  bool is_pending() const { return pending.load(std::memory_order_acquire); }

  // Scratch space for the provider. It comes first, so its address is the operation's.
  fi_context2 context{};
  Transfer transfer{};
  Lane* lane = nullptr;
  int error = 0;
  std::atomic<bool> pending = false;
};

// One endpoint, for any number of threads. Where the processor does the copying, a second lane
// helps only if a second core drives it, so a lane may have a thread of its own.
class Lane {
 public:
  Lane(const Domain& domain, bool has_thread);
  ~Lane();

  const Address& address() const { return own_.address; }
  fi_addr_t reach(const Address& peer);
  std::string spell(const Address& peer) const;
  // Null where the provider needs no registration for such memory.
  Owned<fid_mr> register_buffer(const Buffer& buffer);
  uint64_t remote_address(const Buffer& registered, const void* data) const;

  // Always accepts. Operations that the provider has no room for are queued here, in order.
  void submit(Operation& operation, const Transfer& transfer);
  // Makes progress, unless another thread is doing so.
  void poll();
  // Like poll(), for a caller that is waiting. It does nothing if the lane has its own thread.
  void drive() {
    if (!thread_.joinable()) poll();
  }
  // Reads completions, and waits for the lane's lock if another thread holds it.
  void look();
  // Cancels a pending operation. A send that the provider has accepted can't be cancelled.
  void withdraw(Operation& operation);
  // Closes the endpoint. Operations that are still pending stay so, and are never touched again.
  void shut();

 private:
  bool try_post(Operation& operation);
  void post_backlog();
  bool read_completions();
  void finish(Operation& operation, int error);
  bool take_inbox();
  void work();

  const Domain& domain_;

  SpinLock mutex_;  // Held in every call to the provider, which may be a long copy.
  Endpoint own_;    // Its endpoint is null after shut().
  std::map<Address, fi_addr_t> known_;
  std::vector<Operation*> backlog_;
  int64_t unfinished_ = 0;

  std::mutex inbox_mutex_;  // So that handing work to the thread never waits for a copy.
  std::condition_variable inbox_filled_;
  std::vector<Operation*> inbox_;
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace weft::fabric
