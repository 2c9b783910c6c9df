#pragma once

// What kernels have in common: 16-byte accesses, reductions, and two ways to cover a matrix.

#include <cuda_bf16.h>

#include <algorithm>

#include "backends/cuda/dependent_launch.cuh"
#include "kernels/view.h"

namespace weft::cuda {

using Bf16 = __nv_bfloat16;
constexpr unsigned kAllLanes = 0xffffffffU;

using kernels::Floats;
using kernels::Packed;

template <class T, int N>
__device__ Floats<N> unpack(Packed<T, N> packed) {
  Floats<N> result;
#pragma unroll
  for (int i = 0; i < N; ++i) result[i] = static_cast<float>(packed.values[i]);
  return result;
}

template <class T, int N>
__device__ Packed<T, N> pack(const Floats<N>& values) {
  Packed<T, N> result;
  if constexpr (std::is_same_v<T, Bf16> && N % 2 == 0) {
#pragma unroll
    for (int i = 0; i < N; i += 2) {
      reinterpret_cast<__nv_bfloat162&>(result.values[i]) =
          __floats2bfloat162_rn(values[i], values[i + 1]);
    }
  } else {
#pragma unroll
    for (int i = 0; i < N; ++i) result.values[i] = static_cast<T>(values[i]);
  }
  return result;
}

// A Tensor as a kernel sees it, N values at a time. With `int` for the Index, another row of the
// same column costs one instruction and not five.
template <class T, int N = 1, class Index = int64_t>
struct Matrix {
  static constexpr int kWidth = N;
  using Pack = Floats<N>;

  T* data;
  Index stride;

  Matrix(const Tensor& tensor)
      : data(tensor ? tensor.data<T>() : nullptr), stride(static_cast<Index>(tensor.stride)) {}
  __device__ explicit operator bool() const { return data != nullptr; }
  __device__ T& operator()(Index row, Index col) const {
    if constexpr (std::is_same_v<Index, int64_t>) return data[row * stride + col];
    const int pitch = stride * sizeof(T);
    return *reinterpret_cast<T*>(reinterpret_cast<char*>(data + col) + int64_t{row} * pitch);
  }

  // Through a plain 16-byte type, which the compiler won't split into narrower accesses.
  using Raw = std::conditional_t<sizeof(T) * N == 16, uint4, Packed<T, N>>;
  __device__ Packed<T, N> load_packed(Index row, Index col) const {
    const Raw raw = reinterpret_cast<const Raw&>((*this)(row, col));
    return reinterpret_cast<const Packed<T, N>&>(raw);
  }
  __device__ void store_packed(Index row, Index col, Packed<T, N> packed) const {
    reinterpret_cast<Raw&>((*this)(row, col)) = reinterpret_cast<const Raw&>(packed);
  }
  // Into the L2 cache.
  __device__ void prefetch(Index row, Index col) const {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(&(*this)(row, col)));
  }
  __device__ Floats<N> load(Index row, Index col) const { return unpack(load_packed(row, col)); }
  __device__ void store(Index row, Index col, const Floats<N>& values) const {
    store_packed(row, col, pack<T>(values));
  }
};

// The row and column of the index-th of down × across tiles. They go down a band before they go
// across, so that those in flight at once lie close together both ways.
__device__ inline int2 in_bands(int index, int down, int across, int band = 8) {
  const int first = index / (band * across) * band, place = index % (band * across);
  const int height = min(band, down - first);
  return {first + place % height, place / height};
}

inline bool can_pack(std::initializer_list<Tensor> tensors, int64_t count) {
  return std::all_of(tensors.begin(), tensors.end(),
                     [&](const Tensor& t) { return kernels::is_packable(t, count); });
}

// Calls visit.operator()<T>() for the type's CUDA twin.
template <class Visitor>
void with_type(DType dtype, const Visitor& visit) {
  if (dtype == DType::kF32) return visit.template operator()<float>();
  if (dtype == DType::kBF16) return visit.template operator()<Bf16>();
  fail_unsupported(dtype);
}

// Calls visit.operator()<T, N>(), with N values to 16 bytes if all the tensors allow it, and
// else 1. The first tensor gives the type.
template <class Visitor>
void with_packs(std::initializer_list<Tensor> tensors, const Visitor& visit) {
  with_type(tensors.begin()->dtype, [&]<class T>() {
    constexpr int kCount = 16 / sizeof(T);
    if (can_pack(tensors, kCount)) return visit.template operator()<T, kCount>();
    visit.template operator()<T, 1>();
  });
}

constexpr float kLog2E = 1.442695041F;

// The bare instruction. __expf adds as many again, for denormals.
__device__ inline float power_of_two(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}
__device__ inline float fast_exp(float x) { return power_of_two(kLog2E * x); }

struct Plus {
  static constexpr float kNeutral = 0;
  __device__ float operator()(float a, float b) const { return a + b; }
};
struct Larger {
  static constexpr float kNeutral = -INFINITY;
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

template <class Join = Plus>
__device__ float across_warp(float value) {
#pragma unroll
  for (int apart = 16; apart > 0; apart /= 2)
    value = Join()(value, __shfl_xor_sync(kAllLanes, value, apart));
  return value;
}

// Joins K values over threadIdx.x, whose extent is a multiple of 32, for each threadIdx.y apart.
// The whole block calls it, and every thread gets the result.
template <class Join = Plus, int K>
__device__ Floats<K> across_row(Floats<K> values) {
  __shared__ float of_warps[K][32];
  const int warps = blockDim.x / 32;
  const int first = threadIdx.y * warps;
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int k = 0; k < K; ++k) {
    values[k] = across_warp<Join>(values[k]);
    if (lane == 0) of_warps[k][first + threadIdx.x / 32] = values[k];
  }
  __syncthreads();
#pragma unroll
  for (int k = 0; k < K; ++k)
    values[k] = across_warp<Join>(lane < warps ? of_warps[k][first + lane] : Join::kNeutral);
  __syncthreads();
  return values;
}

template <class Join = Plus>
__device__ float across_row(float value) {
  return across_row<Join>(Floats<1>{{value}})[0];
}

template <int N, class Body>
__global__ void __launch_bounds__(256) each_pack_kernel(int64_t rows, int64_t cols, Body body) {
  const int64_t col = (int64_t{blockIdx.x} * blockDim.x + threadIdx.x) * N;
  take_turn();
  if (col >= cols) return;
  for (int64_t row = blockIdx.y * blockDim.y + threadIdx.y; row < rows;
       row += gridDim.y * blockDim.y)
    body(row, col);
}

// body(row, col) for every N-th column of every row.
template <int N, class Body>
void for_each_pack(Device& device, int64_t rows, int64_t cols, const Body& body) {
  const dim3 block = rows < 8 ? dim3(256, 1) : dim3(32, 8);
  const dim3 grid(ceil_div(cols, block.x * N), std::min<int64_t>(ceil_div(rows, block.y), 65535));
  launch_dependent(device, each_pack_kernel<N, Body>, {grid, block}, rows, cols, body);
}

// Lets `kernel` have more than 48 KiB of shared memory.
template <class Kernel>
void allow_shared(const Device& device, Kernel kernel, int64_t bytes) {
  // The driver enforces only the real GPU's limit, and not that of one which it is acting as.
  require_at_most(bytes, device.generation().shared_memory, "a kernel's shared memory");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             static_cast<int>(bytes)),
        "asking for shared memory");
}

}  // namespace weft::cuda
