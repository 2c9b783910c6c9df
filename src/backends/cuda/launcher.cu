// Spreads the portable kernels over a GPU. They are all compiled here.

#include "backends/cuda/fast_paths.h"
#include "backends/cuda/kernel.cuh"
#include "ops/dispatch.h"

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

template <int kSize, int kTeams, class Body>
__global__ void __launch_bounds__(kSize* kTeams, 1) each_row_kernel(int64_t rows, Body body) {
  const int64_t row = int64_t{blockIdx.x} * kTeams + threadIdx.y;
  if (row < rows) body(kernels::Team<Lanes<kSize>>(), row);
}

__global__ void empty_kernel() {}

int compiled_sm() {
  cudaFuncAttributes attributes{};
  check(cudaFuncGetAttributes(&attributes, empty_kernel), "loading the kernels");
  return attributes.ptxVersion;
}

struct Launcher {
  static constexpr int kPack = 8;
  using Bf16View = Matrix<Bf16, kPack>;

  Device& device;

  template <int N, class Body>
  void for_each_pack(int64_t rows, int64_t cols, const Body& body) const {
    cuda::for_each_pack<N>(device, rows, cols, body);
  }
  template <class Body>
  void for_each_row(int64_t rows, int64_t cols, const Body& body) const {
    if (kernels::wants_large_teams(rows, cols)) {
      each_row_kernel<1024, 1><<<rows, 1024, 0, device.stream()>>>(rows, body);
    } else {
      each_row_kernel<32, 8><<<ceil_div(rows, 8), dim3(32, 8), 0, device.stream()>>>(rows, body);
    }
  }
  static constexpr int kStrip = 1;
  template <class Body>
  void for_each_strip(int64_t rows, int64_t cols, const Body& body) const {
    for_each_pack<kStrip>(rows, cols, body);
  }
  template <int N, class Body>
  void add_column_sums(int64_t rows, int64_t cols, float* totals, const Body& body) const {
    for_each_pack_summing<N>(device, rows, cols, totals, body);
  }
  void* scratch(int64_t bytes) const { return device.workspace(bytes); }
};

void run_plain_kernel(Device& device, const ops::LinearAttention& op) {
  Launcher launcher{device};
  kernels::launch(launcher, op);
}

void run_plain_kernel(Device& device, const ops::LinearAttentionBackward& op) {
  Launcher launcher{device};
  kernels::launch(launcher, op);
}

void dispatch(Device& device, const ops::Op& op) {
  ops::dispatch(op, Launcher{device}, [&](const auto& own) -> decltype(execute(device, own)) {
    return execute(device, own);
  });
}

}  // namespace weft::cuda
