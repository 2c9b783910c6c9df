#pragma once

// Matmuls of bf16 tiles in shared memory, on the tensor cores of sm_80 and later. Each warp along
// threadIdx.x computes 16 rows of a result, which stay in its registers.

#include "backends/cuda/kernel.cuh"

namespace weft::cuda::tiles {

constexpr int kBlockThreads = 128, kWarpRows = 16, kBlockRows = 64;

// A warp's [16, kCols] of fp32. Each lane holds part of two rows, 8 apart, and four neighbouring
// lanes share those rows.
template <int kCols>
struct Sums {
  float values[kCols / 8][4] = {};

  static __device__ int row(int half) {
    return threadIdx.x / 32 * kWarpRows + 8 * half + threadIdx.x % 32 / 4;
  }

  // visit(half, col, value, the others' values), where `half` says which of the lane's rows it is.
  template <class Visitor, class... Others>
  __device__ void each(const Visitor& visit, Others&... others) {
#pragma unroll
    for (int i = 0; i < kCols / 2; ++i) {
      const int col = i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2;
      visit(i / 2 % 2, col, values[i / 4][i % 4], others.values[i / 4][i % 4]...);
    }
  }

  // Two neighbouring values of one row, rounded to bf16.
  __device__ uint32_t pair(int run, int half) const {
    const __nv_bfloat162 both =
        __floats2bfloat162_rn(values[run][2 * half], values[run][2 * half + 1]);
    return reinterpret_cast<const uint32_t&>(both);
  }
  // Two runs of columns, as the left operand of multiply_add.
  __device__ uint4 operand(int run) const {
    return {pair(run, 0), pair(run, 1), pair(run + 1, 0), pair(run + 1, 1)};
  }
};

// Joins a value over the four lanes that share a row of Sums.
template <class Join = Plus>
__device__ float across_quad(float value) {
  value = Join()(value, __shfl_xor_sync(kAllLanes, value, 1));
  return Join()(value, __shfl_xor_sync(kAllLanes, value, 2));
}

// Starts a copy to shared memory, or fills the place with zeros if there is nothing to copy.
// `from` is then not read.
template <int kBytes>
__device__ void start_copy(const void* to, const void* from, bool exists) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(to));
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address), "l"(from),
                 "r"(exists ? 16 : 0)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(from),
                 "r"(exists ? 4 : 0)
                 : "memory");
  }
}

// Waits for all the block's copies.
__device__ inline void finish_copies() {
  asm volatile("cp.async.wait_all;" ::: "memory");
  __syncthreads();
}

// Part of a matrix in global memory. A tile may reach past its edges.
struct Region {
  Bf16* data;
  int64_t stride;
  int rows, cols;

  __device__ bool has(int row, int run) const { return row < rows && 8 * run < cols; }
  __device__ uint4* at(int row, int run) const {
    return reinterpret_cast<uint4*>(data + row * stride) + run;
  }
};

// Panels of 64 columns, one after another. A panel's row is 8 runs of 8 values, shuffled against
// bank conflicts.
template <int kRows, int kCols>
struct Tile {
  static_assert(kRows % 8 == 0 && kCols % 64 == 0);
  uint4 runs[kCols / 64][kRows][8];

  __device__ uint4& at(unsigned row, unsigned run) { return runs[run / 8][row][(run ^ row) % 8]; }

  // By the kThreads along threadIdx.x, from anything that has a Region's has() and at().
  template <int kThreads = kBlockThreads, class From = Region>
  __device__ void start_loading(const From& from) {
    const int row = threadIdx.x / 8, run = threadIdx.x % 8;
    uint4* to = &at(row, run);
#pragma unroll
    for (int down = 0; down < kRows; down += kThreads / 8) {
      if (down + kThreads / 8 > kRows && row + down >= kRows) break;
#pragma unroll
      for (int panel = 0; panel < kCols / 64; ++panel) {
        start_copy<16>(to + 8 * (panel * kRows + down), from.at(row + down, run) + 8 * panel,
                       from.has(row + down, run + 8 * panel));
      }
    }
  }

  // Writes each warp's sums out by way of its own rows of this tile, so that rows are written
  // whole.
  template <int kWidth>
  __device__ void store(const Sums<kWidth>& sums, const Region& to) {
    static_assert(kWidth <= kCols);
    const int lane = threadIdx.x % 32;
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kWidth / 4; ++i)
      reinterpret_cast<uint32_t*>(&at(sums.row(i % 2), i / 2))[lane % 4] = sums.pair(i / 2, i % 2);
    __syncwarp();
#pragma unroll
    for (int down = 0; down < kWarpRows; down += 4) {
      const int row = threadIdx.x / 32 * kWarpRows + down + lane / 8;
#pragma unroll
      for (int panel = 0; panel < kWidth / 64; ++panel) {
        const int run = 8 * panel + lane % 8;
        if (to.has(row, run)) *to.at(row, run) = at(row, run);
      }
    }
  }
};

// Four 8 × 8 matrices, laid out for multiply_add. Each lane names one row of one.
template <bool kTransposed>
__device__ uint4 load_matrices(const uint4& row) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(&row));
  uint4 m;
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address));
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(m.x), "=r"(m.y), "=r"(m.z), "=r"(m.w)
                 : "r"(address));
  }
  return m;
}

// sums [16, 8] += a [16, 16] · b [16, 8]
__device__ inline void multiply_add(float (&sums)[4], uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// This warp's rows of a · bᵀ.
template <int kOwn, int kRows, int kCols>
__device__ Sums<kRows> times_transposed(Tile<kOwn, kCols>& a, Tile<kRows, kCols>& b) {
  const int lane = threadIdx.x % 32;
  Sums<kRows> sums;
#pragma unroll
  for (int run = 0; run < kCols / 8; run += 2) {
    const uint4 left =
        load_matrices<false>(a.at(threadIdx.x / 32 * kWarpRows + lane % 16, run + lane / 16));
#pragma unroll
    for (int n = 0; n < kRows / 8; n += 2) {
      const uint4 right =
          load_matrices<false>(b.at(8 * (n + lane / 16) + lane % 8, run + lane / 8 % 2));
      multiply_add(sums.values[n], left, {right.x, right.y});
      multiply_add(sums.values[n + 1], left, {right.z, right.w});
    }
  }
  return sums;
}

// sums += a · b, with `a` rounded to bf16.
template <int kRows, int kCols>
__device__ void add_matmul(Sums<kCols>& sums, const Sums<kRows>& a, Tile<kRows, kCols>& b) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int k = 0; k < kRows / 8; k += 2) {
    const uint4 left = a.operand(k);
#pragma unroll
    for (int run = 0; run < kCols / 8; run += 2) {
      const uint4 right = load_matrices<true>(b.at(8 * k + lane % 16, run + lane / 16));
      multiply_add(sums.values[run], left, {right.x, right.y});
      multiply_add(sums.values[run + 1], left, {right.z, right.w});
    }
  }
}

// The operands and the result of times_transposed.
template <int kOwn, int kRows, int kCols>
struct Product {
  __device__ Product(Sums<kRows>& result, Tile<kOwn, kCols>& left, Tile<kRows, kCols>& right)
      : sums(result), a(left), b(right) {}

  Sums<kRows>& sums;
  Tile<kOwn, kCols>& a;
  Tile<kRows, kCols>& b;
};

// These matmuls as a template argument, for kernels that are also compiled with Hopper's.
struct Warps {
  static constexpr int kRowsTogether = kWarpRows;  // That one instruction multiplies.
  static constexpr int kSharedMemory = 99 * 1024;  // That a block can count on.
  static constexpr bool kAsynchronous = false;     // Whether meanwhile() overlaps the matmuls.

  static __device__ void finish_copies() { tiles::finish_copies(); }
  // The products' sums must be zeros.
  template <class Meanwhile, class... Products>
  static __device__ void multiply_transposed(const Meanwhile& meanwhile, Products... products) {
    meanwhile();
    ((products.sums = times_transposed(products.a, products.b)), ...);
  }
  template <int kRows, int kCols>
  static __device__ void add_matmul(Sums<kCols>& sums, const Sums<kRows>& a,
                                    Tile<kRows, kCols>& b) {
    tiles::add_matmul(sums, a, b);
  }
};

}  // namespace weft::cuda::tiles
