#pragma once

// One warp's matmuls, in squares of 16 × 16. A square in registers is either a Square of fp32, or
// a uint4 of 16-bit values that is laid out as the left or the right operand of a product.

#include <cuda_fp16.h>

#include "backends/cuda/warp_tiles.cuh"

namespace weft::cuda::recurrent {

constexpr int kSide = 16;

__device__ inline int lane_index() { return threadIdx.x % 32; }
// The shuffle shows the compiler that a branch on it doesn't divide the warp.
__device__ inline int warp_index() { return __shfl_sync(kAllLanes, threadIdx.x / 32, 0); }

// Transposes each 8 × 8 quarter where it lies, which turns a left operand into a right one.
__device__ inline uint4 flip_quarters(uint4 square) {
  const auto flip = [](uint32_t in) {
    uint32_t out;
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(out) : "r"(in));
    return out;
  };
  return {flip(square.x), flip(square.y), flip(square.z), flip(square.w)};
}

// As tiles::multiply_add, for operands in fp16.
__device__ inline void multiply_add_fp16(float (&sums)[4], uint4 a, uint2 b) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b.x), "r"(b.y));
}

// A lane has eight of its values, in two rows and four columns.
struct Square {
  float values[2][4] = {};

  __device__ float& operator[](int i) { return values[i / 4][i % 4]; }
  __device__ float operator[](int i) const { return values[i / 4][i % 4]; }
  static __device__ int half(int i) { return i / 2 % 2; }  // Which of the lane's rows.
  static __device__ int row(int i) { return 8 * half(i) + lane_index() / 4; }
  static __device__ int col(int i) { return 8 * (i / 4) + 2 * (lane_index() % 4) + i % 2; }

  // The square whose i-th value is value(i).
  template <class Value>
  static __device__ Square of(const Value& value) {
    Square result;
#pragma unroll
    for (int i = 0; i < 8; ++i) result[i] = value(i);
    return result;
  }
  static __device__ Square widened(uint4 left) {
    const uint32_t pairs[] = {left.x, left.y, left.z, left.w};
    return of([&](int i) {
      return __uint_as_float(i % 2 == 0 ? pairs[i / 2] << 16 : pairs[i / 2] & 0xffff0000U);
    });
  }
  // As a left operand.
  template <class T = Bf16>
  __device__ uint4 rounded() const {
    const auto pair = [&](int i) {
      if constexpr (std::is_same_v<T, Bf16>) {
        const __nv_bfloat162 both = __floats2bfloat162_rn((*this)[i], (*this)[i + 1]);
        return reinterpret_cast<const uint32_t&>(both);
      } else {
        const __half2 both = __floats2half2_rn((*this)[i], (*this)[i + 1]);
        return reinterpret_cast<const uint32_t&>(both);
      }
    };
    return {pair(0), pair(2), pair(4), pair(6)};
  }

  __device__ Square operator*(float factor) const {
    return of([&](int i) { return (*this)[i] * factor; });
  }
  __device__ Square times_columns(const float* factors) const {
    return of([&](int i) { return (*this)[i] * factors[col(i)]; });
  }
  template <class T = Bf16>
  __device__ void add_product(uint4 left, uint4 right) {
    if constexpr (std::is_same_v<T, Bf16>) {
      tiles::multiply_add(values[0], left, {right.x, right.y});
      tiles::multiply_add(values[1], left, {right.z, right.w});
    } else {
      multiply_add_fp16(values[0], left, {right.x, right.y});
      multiply_add_fp16(values[1], left, {right.z, right.w});
    }
  }
};

// Where a square of bf16 lies in memory. Each of its rows is two runs of 8 values. Operands can be
// loaded only from shared memory.
struct SquareView {
  uint4* first;
  int row_step, run_step;

  __device__ uint4& run(int row, int index) const {
    return first[row * row_step + index * run_step];
  }

  __device__ uint4 left() const { return tiles::load_matrices<false>(down_first()); }
  __device__ uint4 right() const { return tiles::load_matrices<true>(down_first()); }
  __device__ uint4 transposed_left() const { return tiles::load_matrices<true>(across_first()); }
  __device__ uint4 transposed_right() const { return tiles::load_matrices<false>(across_first()); }

  // Stores a left operand, with the lane's two rows at these.
  __device__ void store(uint4 left, int upper = Square::row(0), int lower = Square::row(2)) const {
    const auto pair = [&](int row, int index) -> uint32_t& {
      return reinterpret_cast<uint32_t*>(&run(row, index))[lane_index() % 4];
    };
    pair(upper, 0) = left.x;
    pair(lower, 0) = left.y;
    pair(upper, 1) = left.z;
    pair(lower, 1) = left.w;
  }

 private:
  // This lane's run, for two orders of the four quarters.
  __device__ uint4& down_first() const { return run(lane_index() % 16, lane_index() / 16); }
  __device__ uint4& across_first() const {
    return run(lane_index() / 16 * 8 + lane_index() % 8, lane_index() / 8 % 2);
  }
};

// A square by itself. Each quarter is contiguous, so it loads without bank conflicts.
struct StoredSquare {
  uint4 runs[2][kSide];

  __device__ SquareView view() { return {runs[0], 1, kSide}; }
};

// A Square in shared memory, from which each lane takes back what it put there.
struct ParkedSquare {
  float4 values[2][32];

  __device__ Square get() const {
    const float4 a = values[0][lane_index()], b = values[1][lane_index()];
    return {{{a.x, a.y, a.z, a.w}, {b.x, b.y, b.z, b.w}}};
  }
  __device__ void put(const Square& square) {
    values[0][lane_index()] = {square[0], square[1], square[2], square[3]};
    values[1][lane_index()] = {square[4], square[5], square[6], square[7]};
  }
};

}  // namespace weft::cuda::recurrent
