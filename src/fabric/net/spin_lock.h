#pragma once

#include <atomic>
#include <thread>

namespace weft::fabric {

// For locks that every message takes and two threads seldom want at once. A mutex's calls and its
// second atomic operation would add a fifth to a small message's time over shared memory.
class SpinLock {
 public:
  bool try_lock() { return !is_held_.exchange(true, std::memory_order_acquire); }
  void lock() {
    while (!try_lock()) std::this_thread::yield();
  }
  void unlock() { is_held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> is_held_ = false;
};

}  // namespace weft::fabric
