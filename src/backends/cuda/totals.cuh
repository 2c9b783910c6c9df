#pragma once

// Sums that many blocks add to, such as a bias's gradient. They usually meet in atomic additions,
// whose order varies from run to run. On a deterministic device, each part of the grid adds to
// zeros of its own, and those are then added up in order.

#include "backends/cuda/kernel.cuh"

namespace weft::cuda {

struct Totals {
  float* values;  // Null if they aren't wanted.
  int64_t pitch;

  __device__ explicit operator bool() const { return values != nullptr; }
  // No two blocks of one part may add to the same place.
  __device__ float* of_part(int64_t part) const { return values + part * pitch; }
};

// Calls launch() with Totals for each of `tensors`, which are contiguous fp32 or absent.
void with_totals(Device& device, int64_t parts, std::initializer_list<Tensor> tensors,
                 const std::function<void(const Totals*)>& launch);

// Thread x of each y holds sums for the columns from first + x * N on. Adds them up over y, and
// then into `totals`, with neighbouring threads at neighbouring addresses. blockDim.x * N <= kRoom.
template <int kRoom, int N>
__device__ void add_column_sums(const Floats<N>& sums, float* totals, int64_t first, int64_t cols) {
  __shared__ float joined[kRoom];
  for (unsigned y = 0; y < blockDim.y; ++y) {
    if (threadIdx.y == y) {
#pragma unroll
      for (int i = 0; i < N; ++i)
        joined[threadIdx.x * N + i] = sums[i] + (y > 0 ? joined[threadIdx.x * N + i] : 0);
    }
    __syncthreads();
  }
  for (unsigned i = threadIdx.y * blockDim.x + threadIdx.x; i < blockDim.x * N;
       i += blockDim.x * blockDim.y) {
    if (first + i < cols) atomicAdd(&totals[first + i], joined[i]);
  }
  __syncthreads();
}

template <int N, class Body>
__global__ void __launch_bounds__(256)
    summing_kernel(int64_t rows, int64_t cols, Totals totals, Body body) {
  const int64_t first = int64_t{blockIdx.x} * 32 * N;
  const int64_t col = first + threadIdx.x * N;
  Floats<N> sums = {};
  take_turn();
  if (col < cols) {
#pragma unroll 4
    for (int64_t row = blockIdx.y * 8 + threadIdx.y; row < rows; row += gridDim.y * 8)
      sums += body(row, col);
  }
  add_column_sums<32 * N>(sums, totals.of_part(blockIdx.y), first, cols);
}

// The same, and adds the Floats<N> that body returns to the columns of `totals`. Each block takes
// many rows, which keeps the atomic additions few.
template <int N, class Body>
void for_each_pack_summing(Device& device, int64_t rows, int64_t cols, float* totals,
                           const Body& body) {
  const int64_t across = ceil_div(cols, 32 * N);
  const dim3 grid(across,
                  std::min(ceil_div(rows, 128), ceil_div(48 * device.multiprocessors(), across)));
  with_totals(device, grid.y, {Tensor::borrow(totals, DType::kF32, 1, cols)},
              [&](const Totals* to) {
                launch_dependent(device, summing_kernel<N, Body>, {grid, dim3(32, 8)}, rows, cols,
                                 to[0], body);
              });
}

}  // namespace weft::cuda
