#pragma once

// Signs that this process is getting on, which a rank's heartbeat carries.

#include <atomic>
#include <cstdint>

namespace weft {

struct Activity {
  // Increases with any operation, any line of progress, and any block read or written.
  int64_t progress() const;
  void advance() { steps.fetch_add(1, std::memory_order_relaxed); }

  std::atomic<int64_t> steps = 0;
  std::atomic<int64_t> messages = 0;     // That it has begun.
  std::atomic<bool> is_waiting = false;  // For other ranks.
};

Activity& this_process();

}  // namespace weft
