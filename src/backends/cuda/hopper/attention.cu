// The kernels of flash_attention.cuh with wgmma.

#include "backends/cuda/flash_attention.cuh"
#include "backends/cuda/hopper/warp_groups.cuh"

namespace weft::cuda::flash {
namespace {

struct WarpGroups {
  static constexpr int kRowsTogether = 64, kSharedMemory = 227 * 1024;
  static constexpr bool kAsynchronous = true;

  static __device__ void finish_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    hopper::publish_stores();
    __syncthreads();
  }

  template <class Meanwhile, class... Products>
  static __device__ void multiply_transposed(const Meanwhile& meanwhile, Products... products) {
    const auto start = [](auto p) {
      start_product(p, describe(p.a.at(threadIdx.x / 128 * kRowsTogether, 0)),
                    describe(p.b.at(0, 0)));
    };
    start_batch([&] { (start(products), ...); }, products.sums...);
    meanwhile();
    await_batches(products.sums...);
  }

  template <int kRows, int kCols>
  static __device__ void add_matmul(Sums<kCols>& sums, const Sums<kRows>& a,
                                    Tile<kRows, kCols>& b) {
    const InRegisters left(a);
    const uint64_t right = describe(b.at(0, 0));
    start_batch([&] { start_matmul(sums, left, right); }, sums);
    await_batches(sums);
  }
};

}  // namespace

template <class Kind>
Kind hopper_kernels(const Arguments& a) {
  // At heads of 128, the forward over long prompts is fastest with larger tiles than the backward.
  using Usual = std::conditional_t<std::is_same_v<Kind, PrefillKernel>,
                                   Shape<WarpGroups, 128, 128, 128, 64, 64, 2, 2>,
                                   Shape<WarpGroups, 128, 128, 64, 32, 64, 4, 2>>;
  return narrowest<Kind, Shape<WarpGroups, 64, 64, 64, 64, 64, 4, 3>, Usual,
                   Shape<WarpGroups, 192, 128, 64, 32, 32, 3, 2>,
                   Shape<WarpGroups, 256, 256, 128, 64, 48, 1, 1>,
                   Shape<WarpGroups, 256, 256, 64, 32, 16, 1, 1, 2>>(a);
}
template Kernels hopper_kernels(const Arguments& a);
template PrefillKernel hopper_kernels(const Arguments& a);

}  // namespace weft::cuda::flash
