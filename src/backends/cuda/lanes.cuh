#pragma once

// What kernels::Team needs of a GPU: sums, maxima and scans over a warp or a block.

#include "backends/cuda/kernel.cuh"

namespace weft::cuda {

// The threads along x: one warp, or a whole block.
template <int kSize>
struct Lanes {
  using Sum = float;
  static constexpr bool kIsWarp = kSize == 32;

  __device__ int lane() const { return threadIdx.x; }
  __device__ int size() const { return kSize; }
  // There are few blocks, so each thread must keep several loads in flight.
  template <class Visit>
  __device__ void each(int count, const Visit& visit) const {
#pragma unroll(kIsWarp ? 1 : 8)
    for (int i = lane(); i < count; i += kSize) visit(i);
  }
  template <class T>
  __device__ T total(T value) const {
    return join(value, [](T a, T b) { return a + b; });
  }
  template <class T>
  __device__ T maximum(T value) const {
    return join(value, [](T a, T b) { return max(a, b); });
  }
  __device__ int total_before(int value) const {
    int before = total_before_in_warp(value);
    if constexpr (!kIsWarp) {
      const int of_warp = share(__shfl_sync(kAllLanes, before + value, 31));
      before += __shfl_sync(kAllLanes, total_before_in_warp(of_warp), lane() / 32);
    }
    return before;
  }
  __device__ void barrier() const { kIsWarp ? __syncwarp() : __syncthreads(); }

 private:
  // Gives lane i of every warp the value that warp i has.
  template <class T>
  __device__ T share(T of_warp) const {
    static_assert(kSize == 32 * 32);
    __shared__ T of_warps[32];
    __syncthreads();
    if (lane() % 32 == 0) of_warps[lane() / 32] = of_warp;
    __syncthreads();
    return of_warps[lane() % 32];
  }
  template <class T, class Join>
  __device__ T join(T value, const Join& join_two) const {
    const auto over_warp = [&](T own) {
      for (int apart = 16; apart > 0; apart /= 2)
        own = join_two(own, __shfl_xor_sync(kAllLanes, own, apart));
      return own;
    };
    value = over_warp(value);
    if constexpr (!kIsWarp) value = over_warp(share(value));
    return value;
  }
  __device__ int total_before_in_warp(int value) const {
    int through = value;
    for (int apart = 1; apart < 32; apart *= 2) {
      const int earlier = __shfl_up_sync(kAllLanes, through, apart);
      if (lane() % 32 >= apart) through += earlier;
    }
    return through - value;
  }
};

}  // namespace weft::cuda
