// The kernels of flash_attention.cuh with wgmma, in which four warps multiply 64 rows together and
// read each streamed tile once between them. Tiles and sums are laid out as wgmma wants them.

#include "backends/cuda/flash_attention.cuh"
#include "backends/cuda/hopper/instructions.cuh"

namespace weft::cuda::flash {
namespace {

#define WEFT_RUN(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define WEFT_FOUR_RUNS(i) WEFT_RUN(i), WEFT_RUN(i + 1), WEFT_RUN(i + 2), WEFT_RUN(i + 3)
#define WEFT_8_SUMS "%0, %1, %2, %3, %4, %5, %6, %7"
#define WEFT_16_SUMS WEFT_8_SUMS ", %8, %9, %10, %11, %12, %13, %14, %15"
#define WEFT_24_SUMS WEFT_16_SUMS ", %16, %17, %18, %19, %20, %21, %22, %23"
#define WEFT_32_SUMS WEFT_24_SUMS ", %24, %25, %26, %27, %28, %29, %30, %31"
#define WEFT_WGMMA(cols) "wgmma.mma_async.sync.aligned.m64n" #cols "k16.f32.bf16.bf16 "

// Starts sums [64, kCols] += a [64, 16] · bᵀ.
template <int kCols>
__device__ void start_transposed(float (*sums)[4], uint64_t a, uint64_t b) {
  if constexpr (kCols == 16) {
    asm volatile(WEFT_WGMMA(16) "{" WEFT_8_SUMS "}, %8, %9, 1, 1, 1, 0, 0;"
                 : WEFT_RUN(0), WEFT_RUN(1)
                 : "l"(a), "l"(b));
  } else if constexpr (kCols == 32) {
    asm volatile(WEFT_WGMMA(32) "{" WEFT_16_SUMS "}, %16, %17, 1, 1, 1, 0, 0;"
                 : WEFT_FOUR_RUNS(0)
                 : "l"(a), "l"(b));
  } else if constexpr (kCols == 48) {
    asm volatile(WEFT_WGMMA(48) "{" WEFT_24_SUMS "}, %24, %25, 1, 1, 1, 0, 0;"
                 : WEFT_FOUR_RUNS(0), WEFT_RUN(4), WEFT_RUN(5)
                 : "l"(a), "l"(b));
  } else {
    static_assert(kCols == 64);
    asm volatile(WEFT_WGMMA(64) "{" WEFT_32_SUMS "}, %32, %33, 1, 1, 1, 0, 0;"
                 : WEFT_FOUR_RUNS(0), WEFT_FOUR_RUNS(4)
                 : "l"(a), "l"(b));
  }
}

// Starts sums [64, 64] += a [64, 16] · b, with `a` in registers.
__device__ void start_from_registers(float (*sums)[4], uint4 a, uint64_t b) {
  asm volatile(WEFT_WGMMA(64) "{" WEFT_32_SUMS "}, {%32, %33, %34, %35}, %36, 1, 1, 1, 1;"
               : WEFT_FOUR_RUNS(0), WEFT_FOUR_RUNS(4)
               : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b));
}

// Keeps the compiler from moving any use of the sums across this point.
template <int kCols>
__device__ void pin(Sums<kCols>& all) {
  auto& sums = all.values;
#pragma unroll
  for (int i = 0; i < kCols / 8; ++i) asm volatile("" : WEFT_RUN(i)::"memory");
}

// Starts the matmuls that add to `sums`, and waits for them after meanwhile().
template <class Start, class Meanwhile, class... AllSums>
__device__ void run_matmuls(const Start& start, const Meanwhile& meanwhile, AllSums&... sums) {
  (pin(sums), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
  start();
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
  meanwhile();
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  (pin(sums), ...);
}

// Adding n to a descriptor moves it on by n runs. The shuffle tells the compiler that all lanes
// have the same one.
__device__ uint64_t describe(const uint4& run) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(&run));
  return hopper::describe_operand(__shfl_sync(kAllLanes, address, 0));
}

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
    run_matmuls([&] { (start(products), ...); }, meanwhile, products.sums...);
  }

  template <int kRows, int kCols>
  static __device__ void add_matmul(Sums<kCols>& sums, const Sums<kRows>& a,
                                    Tile<kRows, kCols>& b) {
    uint4 left[kRows / 16];
#pragma unroll
    for (int k = 0; k < kRows / 16; ++k) {
      left[k] = a.operand(2 * k);
      asm volatile("" : "+r"(left[k].x), "+r"(left[k].y), "+r"(left[k].z), "+r"(left[k].w));
    }
    const uint64_t right = describe(b.at(0, 0));
    const auto start_all = [&] {
#pragma unroll
      for (int k = 0; k < kRows / 16; ++k) {
#pragma unroll
        for (int panel = 0; panel < kCols / 64; ++panel)
          start_from_registers(&sums.values[8 * panel], left[k],
                               right + 8 * (panel * kRows + 16 * k));
      }
    };
    run_matmuls(start_all, [] {}, sums);
  }

 private:
  template <int kOwn, int kRows, int kCols>
  static __device__ void start(Product<kOwn, kRows, kCols> p) {
    const uint64_t left = describe(p.a.at(threadIdx.x / 128 * kRowsTogether, 0));
    const uint64_t right = describe(p.b.at(0, 0));
#pragma unroll
    for (int run = 0; run < kCols / 8; run += 2) {
      start_transposed<kRows>(p.sums.values, left + run / 8 * 8 * kOwn + run % 8,
                              right + run / 8 * 8 * kRows + run % 8);
    }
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
