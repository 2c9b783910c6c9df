#pragma once

// libstand-in.so answers for libfabric and for CUDA's driver. It shows tcp on loopback as two fast
// links, "fake0" and "fake1", that reach GPU memory, need every buffer registered, take no message
// above 1 MiB, and are too busy for every third call. Its "GPU memory" is the host's.

#include <array>
#include <atomic>

struct StandIn {
  std::atomic<int> registrations, gpu_registrations, dma_buf_registrations, reads, refusals;
  std::atomic<int> sends[2];          // Of data, on each link.
  std::atomic<int> receives, losses;  // Of data.
  std::atomic<int> closed_endpoints;

  // Faults, for a test to turn on.
  std::atomic<bool> loses_data;           // Notes still pass.
  std::atomic<bool> is_stuck;             // Too busy for every call.
  std::atomic<bool> has_no_memory;        // To register.
  std::atomic<bool> stalls_after_cancel;  // The next look for completions is slow, and finds none.
  std::atomic<bool> closes_slowly;
  std::atomic<bool> blames_itself;  // Once: an error whose context is `own_buffer`.
  std::array<int64_t, 64> own_buffer;
};
