#pragma once

// The matmuls of warp_tiles.cuh with wgmma, in which four warps multiply 64 rows together and read
// each tile once between them. Tiles and sums are laid out as wgmma wants them.

#include "backends/cuda/hopper/instructions.cuh"
#include "backends/cuda/warp_tiles.cuh"

namespace weft::cuda::tiles {

#define WEFT_RUN(i) "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
#define WEFT_FOUR_RUNS(i) WEFT_RUN(i), WEFT_RUN(i + 1), WEFT_RUN(i + 2), WEFT_RUN(i + 3)
#define WEFT_NEW_RUN(i) "=f"(sums[i][0]), "=f"(sums[i][1]), "=f"(sums[i][2]), "=f"(sums[i][3])
#define WEFT_NEW_RUNS(i) WEFT_NEW_RUN(i), WEFT_NEW_RUN(i + 1)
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
  } else {
    static_assert(kCols == 48);
    asm volatile(WEFT_WGMMA(48) "{" WEFT_24_SUMS "}, %24, %25, 1, 1, 1, 0, 0;"
                 : WEFT_FOUR_RUNS(0), WEFT_RUN(4), WEFT_RUN(5)
                 : "l"(a), "l"(b));
  }
}

// Starts sums [64, 64] (+)= a [64, 16] · bᵀ, or aᵀ · b if the depth runs down the rows of both.
// Zeros that are written for one matmul while another runs make the compiler wait for that other.
template <bool kDepthDown>
__device__ void start_square(float (*sums)[4], uint64_t a, uint64_t b, bool adds) {
  if (adds) {
    asm volatile(WEFT_WGMMA(64) "{" WEFT_32_SUMS "}, %32, %33, 1, 1, 1, %34, %34;"
                 : WEFT_FOUR_RUNS(0), WEFT_FOUR_RUNS(4)
                 : "l"(a), "l"(b), "n"(kDepthDown ? 1 : 0));
  } else {
    asm volatile(WEFT_WGMMA(64) "{" WEFT_32_SUMS "}, %32, %33, 0, 1, 1, %34, %34;"
                 : WEFT_NEW_RUNS(0), WEFT_NEW_RUNS(2), WEFT_NEW_RUNS(4), WEFT_NEW_RUNS(6)
                 : "l"(a), "l"(b), "n"(kDepthDown ? 1 : 0));
  }
}

// Starts sums [64, 64] += a [64, 16] · b, with `a` in registers.
__device__ inline void start_from_registers(float (*sums)[4], uint4 a, uint64_t b) {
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

// Adding n to a descriptor moves it on by n runs. The shuffle tells the compiler that all lanes
// have the same one.
__device__ inline uint64_t describe(const uint4& run) {
  return hopper::describe_operand(__shfl_sync(kAllLanes, hopper::address_of(run), 0));
}

// A warp's rows, rounded to bf16, as the left side of a matmul.
template <int kCols>
struct InRegisters {
  uint4 runs[kCols / 16];

  __device__ explicit InRegisters(const Sums<kCols>& sums) {
#pragma unroll
    for (int k = 0; k < kCols / 16; ++k) {
      runs[k] = sums.operand(2 * k);
      asm volatile("" : "+r"(runs[k].x), "+r"(runs[k].y), "+r"(runs[k].z), "+r"(runs[k].w));
    }
  }
};

// Starts this group's rows of a · bᵀ, which `left` and `right` describe. The sums must be zeros,
// unless they are 64 wide.
template <int kOwn, int kRows, int kCols>
__device__ void start_product(Product<kOwn, kRows, kCols> p, uint64_t left, uint64_t right) {
#pragma unroll
  for (int run = 0; run < kCols / 8; run += 2) {
    const uint64_t a = left + run / 8 * 8 * kOwn + run % 8,
                   b = right + run / 8 * 8 * kRows + run % 8;
    if constexpr (kRows == 64) {
      start_square<false>(p.sums.values, a, b, run > 0);
    } else {
      start_transposed<kRows>(p.sums.values, a, b);
    }
  }
}

// Starts sums += a · the tile that `right` describes.
template <int kRows, int kCols>
__device__ void start_matmul(Sums<kCols>& sums, const InRegisters<kRows>& a, uint64_t right) {
#pragma unroll
  for (int k = 0; k < kRows / 16; ++k) {
#pragma unroll
    for (int panel = 0; panel < kCols / 64; ++panel)
      start_from_registers(&sums.values[8 * panel], a.runs[k],
                           right + 8 * (panel * kRows + 16 * k));
  }
}

using hopper::start_batch, hopper::await_batches;

}  // namespace weft::cuda::tiles
