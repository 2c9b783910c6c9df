#pragma once

// Programmatic dependent launch. From sm_90 on, a kernel may start while those before it in the
// stream still run, which hides the cost of its launch and lets it prefetch. That matters in a
// decoding step, whose kernels take a few microseconds each.
//
// Any memory may still be in use by an earlier kernel, weights included. So every thread of a
// kernel that launch_dependent() starts calls await_earlier_kernels() before it reads, writes or
// returns. Until then it may only prefetch into the L2 cache, which is never stale, and read what
// the host uploaded, since no kernel overlaps an upload, or what Device::is_settled() allows. A
// block with no work may return at once, if another one waits.

#include <type_traits>

#include "backends/cuda/device.h"

namespace weft::cuda {

// The next kernel may start once every block of this one has called this, or has ended.
__device__ inline void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Returns when all earlier kernels have ended, and their writes can be seen.
__device__ inline void await_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The first line of a kernel that has nothing to prefetch.
__device__ inline void take_turn() {
  let_next_kernel_start();
  await_earlier_kernels();
}

// Starts fetching memory into the L2 cache. The address and the size are multiples of 16.
__device__ inline void prefetch_bytes(const void* from, int bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(from), "r"(bytes));
#endif
}

struct Grid {
  dim3 blocks, threads;
  int64_t shared_bytes = 0;
  int cluster = 1;  // Blocks along x. More than one needs Device::has_sm90_launches().
};

// On earlier GPUs this is an ordinary launch.
template <class... Parameters>
void launch_dependent(Device& device, void (*kernel)(Parameters...), const Grid& grid,
                      const std::type_identity_t<Parameters>&... arguments) {
  cudaLaunchAttribute attributes[2] = {};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1};
  const unsigned count = !device.has_sm90_launches() ? 0 : grid.cluster > 1 ? 2 : 1;
  const cudaLaunchConfig_t config{
      grid.blocks,     grid.threads, static_cast<size_t>(grid.shared_bytes),
      device.stream(), attributes,   count};
  cudaLaunchKernelEx(&config, kernel, arguments...);  // Device::execute() reports a failure.
}

}  // namespace weft::cuda
