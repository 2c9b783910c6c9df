#pragma once

// libstand-in.so answers for libfabric and for CUDA's driver. It shows tcp on loopback as two fast
// links, "fake0" and "fake1", that reach GPU memory, need every buffer registered, take no message
// above 1 MiB, and are too busy for every third call. Its "GPU memory" is the host's.

#include <atomic>

struct StandIn {
  std::atomic<int> registrations, gpu_registrations, dma_buf_registrations, reads, refusals;
  std::atomic<int> sends[2];     // Of data, on each link.
  std::atomic<bool> loses_data;  // Notes still pass.
};
