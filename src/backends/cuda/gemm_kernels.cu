// The matmuls that cuBLAS lacks, or is slow at.

#include <cuda_pipeline.h>
#include <mma.h>

#include "backends/cuda/gemm_batch.h"
#include "backends/cuda/kernel.cuh"

namespace weft::cuda {
namespace {

namespace wmma = nvcuda::wmma;

constexpr int64_t kMostBlocks = INT32_MAX;

// Tile `index` of a batch whose results are cut into squares.
struct TilePlace {
  __device__ TilePlace(const ops::GemmShape& g, int64_t index, int side) {
    const int64_t across = ceil_div(g.n, side), each = ceil_div(g.m, side) * across;
    matmul = index / each;
    top = index % each / across * side;
    left = index % each % across * side;
  }
  int64_t matmul, top, left;
};

int64_t count_tiles(const ops::GemmShape& g, int side) {
  return g.count * ceil_div(g.m, side) * ceil_div(g.n, side);
}

constexpr int kSide = 16;  // A block is kSide × kSide threads,
constexpr int kEach = 4;   // and each holds kEach × kEach sums.
constexpr int kTile = kSide * kEach;

template <class Gemm>
__global__ void __launch_bounds__(kSide* kSide) tiled_kernel(Gemm all, int64_t tiles) {
  using Factor = typename Gemm::Factor;
  __shared__ Factor a[kSide][kTile + 1], b[kSide][kTile + 1];
  const int x = threadIdx.x, y = threadIdx.y;
  for (int64_t tile = blockIdx.x; tile < tiles; tile += gridDim.x) {
    const TilePlace at(all, tile, kTile);
    const Gemm one = all.single(at.matmul);
    typename Gemm::Sum sums[kEach][kEach] = {};
    for (int64_t first = 0; first < one.k; first += kSide) {
      // Neighbouring threads read neighbouring elements, whichever way the matrix lies.
      for (int i = 0; i < kTile; i += kSide) {
        const int r = i + (one.a.transposed ? x : y), a_depth = one.a.transposed ? y : x;
        const int c = i + (one.b.transposed ? y : x), b_depth = one.b.transposed ? x : y;
        const bool in_a = at.top + r < one.m && first + a_depth < one.k;
        const bool in_b = at.left + c < one.n && first + b_depth < one.k;
        a[a_depth][r] = in_a ? Gemm::load(one.a, at.top + r, first + a_depth) : Factor{};
        b[b_depth][c] = in_b ? Gemm::load(one.b, first + b_depth, at.left + c) : Factor{};
      }
      __syncthreads();
#pragma unroll 2
      for (int d = 0; d < kSide; ++d) {
#pragma unroll
        for (int i = 0; i < kEach * kEach; ++i) {
          auto& sum = sums[i / kEach][i % kEach];
          sum = sum + a[d][i / kEach * kSide + y] * b[d][i % kEach * kSide + x];
        }
      }
      __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < kEach * kEach; ++i) {
      const int64_t row = at.top + i / kEach * kSide + y, col = at.left + i % kEach * kSide + x;
      if (row < one.m && col < one.n) one.store(row, col, sums[i / kEach][i % kEach]);
    }
  }
}

template <class Gemm>
__global__ void __launch_bounds__(256) finish_kernel(Gemm all) {
  for (int64_t line = blockIdx.x; line < all.count * all.m; line += gridDim.x) {
    const Gemm one = all.single(line / all.m);
    const int64_t row = line % all.m;
    for (int64_t col = threadIdx.x; col < all.n; col += blockDim.x) one.finish_in_place(row, col);
  }
}

// A warp computes a square of 32 on the tensor cores, from 2 × 2 fragments of 16. Such matmuls
// cost only their traffic, so each access to global memory is of 16 bytes, and no warp waits for
// another. The padding keeps rows in different banks.
constexpr int kWarps = 4;
constexpr int kSquare = 32;
constexpr int kInPitch = kSquare + 8;
constexpr int kOutPitch = kSquare + 4;

union alignas(32) WarpMemory {
  uint16_t in[2][kSquare * kInPitch];
  float out[kSquare * kOutPitch];
};

// Starts to copy the square at (top, left) of a rows × cols matrix, as stored, with zeros outside
// it.
__device__ void stage(uint16_t* to, const uint16_t* matrix, int64_t ld, int top, int left, int rows,
                      int cols) {
#pragma unroll
  for (int pass = 0; pass < 4; ++pass) {
    const int r = pass * 8 + threadIdx.x / 4, c = threadIdx.x % 4 * 8;
    if (top + r < rows && left + c < cols) {
      __pipeline_memcpy_async(to + r * kInPitch + c, matrix + (top + r) * ld + left + c, 16);
    } else {
      *reinterpret_cast<uint4*>(to + r * kInPitch + c) = make_uint4(0, 0, 0, 0);
    }
  }
}

template <class Use, bool kTransposed>
using Fragment = wmma::fragment<Use, 16, 16, 16, Bf16,
                                std::conditional_t<kTransposed, wmma::col_major, wmma::row_major>>;

// The fragment at (row, col) of op(X)'s staged square.
template <class Use, bool kTransposed>
__device__ Fragment<Use, kTransposed> fragment_at(const uint16_t* staged, int row, int col) {
  Fragment<Use, kTransposed> fragment;
  const int offset = kTransposed ? col * kInPitch + row : row * kInPitch + col;
  wmma::load_matrix_sync(fragment, reinterpret_cast<const Bf16*>(staged) + offset, kInPitch);
  return fragment;
}

// The grid is (matmuls / kWarps, squares down, squares across).
template <class Out, bool kTransposeA, bool kTransposeB>
__global__ void __launch_bounds__(32 * kWarps, 8)
    warp_kernel(ops::GemmShape g, float alpha, float beta) {
  __shared__ WarpMemory all_memory[kWarps];
  WarpMemory& memory = all_memory[threadIdx.y];
  const int64_t matmul = int64_t{blockIdx.x} * kWarps + threadIdx.y;
  if (matmul >= g.count) return;
  const int m = g.m, n = g.n, k = g.k, top = blockIdx.y * kSquare, left = blockIdx.z * kSquare;
  const uint16_t *a = g.a.matrix<uint16_t>(matmul), *b = g.b.matrix<uint16_t>(matmul);

  wmma::fragment<wmma::accumulator, 16, 16, 16, float> sums[4];
#pragma unroll
  for (auto& sum : sums) wmma::fill_fragment(sum, 0.0F);
  for (int first = 0; first < k; first += kSquare) {
    kTransposeA ? stage(memory.in[0], a, g.a.ld, first, top, k, m)
                : stage(memory.in[0], a, g.a.ld, top, first, m, k);
    kTransposeB ? stage(memory.in[1], b, g.b.ld, left, first, n, k)
                : stage(memory.in[1], b, g.b.ld, first, left, k, n);
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncwarp();
#pragma unroll
    for (int d = 0; d < kSquare; d += 16) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        wmma::mma_sync(
            sums[i], fragment_at<wmma::matrix_a, kTransposeA>(memory.in[0], i / 2 * 16, d),
            fragment_at<wmma::matrix_b, kTransposeB>(memory.in[1], d, i % 2 * 16), sums[i]);
      }
    }
    __syncwarp();
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    wmma::store_matrix_sync(&memory.out[i / 2 * 16 * kOutPitch + i % 2 * 16], sums[i], kOutPitch,
                            wmma::mem_row_major);
  }
  __syncwarp();

  constexpr int kCount = 16 / sizeof(Out);
  Out* result = g.c.matrix<Out>(matmul);
#pragma unroll
  for (int pass = 0; pass < kSquare / kCount; ++pass) {
    const int at = (pass * 32 + threadIdx.x) * kCount, r = at / kSquare, c = at % kSquare;
    if (top + r >= m || left + c >= n) continue;
    auto* place = reinterpret_cast<uint4*>(result + (top + r) * g.c.ld + left + c);
    const uint4 old = beta != 0 ? *place : make_uint4(0, 0, 0, 0);
    Floats<kCount> values = unpack(reinterpret_cast<const Packed<Out, kCount>&>(old));
    const auto sum = reinterpret_cast<const Packed<float, kCount>&>(memory.out[r * kOutPitch + c]);
#pragma unroll
    for (int i = 0; i < kCount; ++i) values[i] = alpha * sum.values[i] + beta * values[i];
    const Packed<Out, kCount> packed = pack<Out>(values);
    *place = reinterpret_cast<const uint4&>(packed);
  }
}

template <class Out>
auto warp_kernel_for(const ops::Gemm& g) {
  if (g.a.transposed)
    return g.b.transposed ? warp_kernel<Out, true, true> : warp_kernel<Out, true, false>;
  return g.b.transposed ? warp_kernel<Out, false, true> : warp_kernel<Out, false, false>;
}

}  // namespace

void multiply_by_warps(Device& device, const ops::Gemm& g) {
  const auto kernel =
      g.out == ops::Number::kF32 ? warp_kernel_for<float>(g) : warp_kernel_for<Bf16>(g);
  const dim3 grid(ceil_div(g.count, kWarps), ceil_div(g.m, kSquare), ceil_div(g.n, kSquare));
  kernel<<<grid, dim3(32, kWarps), 0, device.stream()>>>(g, static_cast<float>(g.alpha.re),
                                                         static_cast<float>(g.beta.re));
}

void multiply_tiled(Device& device, const ops::Gemm& gemm) {
  const int64_t tiles = count_tiles(gemm, kTile);
  ops::with_types(gemm, [&](const auto& typed) {
    tiled_kernel<<<std::min(tiles, kMostBlocks), dim3(kSide, kSide), 0, device.stream()>>>(typed,
                                                                                           tiles);
  });
}

void finish_in_place(Device& device, const ops::Gemm& gemm) {
  const auto launch = [&](const auto& typed) {
    finish_kernel<<<std::min(gemm.count * gemm.m, kMostBlocks), 256, 0, device.stream()>>>(typed);
  };
  if (gemm.out == ops::Number::kI32) return launch(ops::TypedGemm<int8_t, int32_t>(gemm));
  launch(ops::TypedGemm<int8_t, float>(gemm));
}

}  // namespace weft::cuda
