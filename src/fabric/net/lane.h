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
  size_t bytes;  // When a receive has finished: how many came.
  void* descriptor;
  fi_addr_t peer = FI_ADDR_UNSPEC;
  uint64_t tag = 0;
  std::optional<uint32_t> completion_data;  // From a send to its receive.
  uint64_t remote_address = 0;              // Of a read.
  uint64_t remote_key = 0;
};

// While it is pending it is the lane's, and must be neither read, moved nor freed.
struct Operation {
  bool is_pending() const { return pending.load(std::memory_order_acquire); }

  fi_context2 context{};  // The provider's. It comes first, so its address is the operation's.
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

  // Never refuses: what the provider has no room for waits here, in order.
  void submit(Operation& operation, const Transfer& transfer);
  // Moves things on, unless another thread is doing so.
  void poll();
  // The same, for a caller that is waiting: it leaves a lane's own thread to it.
  void drive() {
    if (!thread_.joinable()) poll();
  }
  // Reads completions, however long another thread has the lane.
  void look();
  // Asks for a pending operation back. A send that the provider has taken can't be had.
  void withdraw(Operation& operation);
  // Closes the endpoint. What is still pending then stays so, and is never touched again.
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
  Endpoint own_;    // Without its endpoint, once it is shut.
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
