// All groups of a Matmul in one launch. A block makes one square tile of one group's matmul, and
// finds that group from the starts, which lie on the device. hopper/ has faster kernels for most.

#include <cuda_pipeline.h>
#include <mma.h>

#include "backends/cuda/fast_paths.h"
#include "backends/cuda/kernel.cuh"

namespace weft::cuda {
namespace {

using ops::MatmulForm;

constexpr int kThreads = 256;

template <class T>
struct Window {
  T* data;
  int64_t stride;
  int rows, cols;

  __device__ T* at(int r, int c) const { return data + r * stride + c; }
  __device__ bool has(int r, int c) const { return r < rows && c < cols; }
  __device__ Window from(int r, int c) const { return {at(r, c), stride, rows - r, cols - c}; }
  __device__ Window rows_of(int64_t first, int count) const {
    return {data + first * stride, stride, count, cols};
  }
};

template <class T>
Window<T> window_of(const Tensor& t) {
  return {t.data<T>(), t.stride, static_cast<int>(t.rows), static_cast<int>(t.cols)};
}

template <class In, class Out>
struct Problem {
  Window<In> a, b;
  Window<Out> out, bias;  // The bias may have no data.
  const int32_t* starts;
  int groups;
  float scale;
  bool accumulate;

  // Narrows the windows to this block's tile. False for a block that has none.
  template <MatmulForm kForm>
  __device__ bool find_tile(int tile) {
    const int across = ceil_div(out.cols, tile), col = blockIdx.x % across * tile;
    int down = blockIdx.x / across, g = 0;
    if constexpr (kForm == MatmulForm::kAtB) {
      const int tiles = ceil_div(a.cols, tile);
      g = down / tiles;
      down %= tiles;
    } else {
      for (int tiles; g < groups && down >= (tiles = ceil_div(starts[g + 1] - starts[g], tile));
           ++g)
        down -= tiles;
      if (g == groups) return false;
    }
    const int first = starts[g], count = starts[g + 1] - first, row = down * tile;
    if (bias.data != nullptr) bias = bias.from(g, col);
    if constexpr (kForm == MatmulForm::kAtB) {
      out = out.rows_of(int64_t{g} * a.cols, a.cols).from(row, col);
      a = a.rows_of(first, count).from(0, row);
      b = b.rows_of(first, count).from(0, col);
    } else {
      out = out.rows_of(first, count).from(row, col);
      a = a.rows_of(first, count).from(row, 0);
      b = b.rows_of(int64_t{g} * (b.rows / groups), b.rows / groups);
      b = kForm == MatmulForm::kABt ? b.from(col, 0) : b.from(0, col);
    }
    return true;
  }
};

// For fp32 and for odd sizes: 16 × 16 threads, each with 2 × 2 sums.
constexpr int kPlainTile = 32;

template <class In, class Out, MatmulForm kForm>
__global__ void __launch_bounds__(kThreads) plain_kernel(Problem<In, Out> p) {
  __shared__ float left[kPlainTile][kPlainTile + 1],
      right[kPlainTile][kPlainTile + 1];  // [k][m or n]
  if (!p.template find_tile<kForm>(kPlainTile)) return;
  const auto value = [](const Window<In>& w, int r, int c) {
    return w.has(r, c) ? static_cast<float>(*w.at(r, c)) : 0;
  };
  const int x = threadIdx.x % 16, y = threadIdx.x / 16;
  float sums[2][2] = {};
  for (int k = 0; k < (kForm == MatmulForm::kAtB ? p.a.rows : p.a.cols); k += kPlainTile) {
    for (int i = threadIdx.x; i < kPlainTile * kPlainTile; i += kThreads) {
      const int r = i / kPlainTile, c = i % kPlainTile;
      (kForm == MatmulForm::kAtB ? left[r][c] : left[c][r]) =
          kForm == MatmulForm::kAtB ? value(p.a, k + r, c) : value(p.a, r, k + c);
      (kForm == MatmulForm::kABt ? right[c][r] : right[r][c]) =
          kForm == MatmulForm::kABt ? value(p.b, r, k + c) : value(p.b, k + r, c);
    }
    __syncthreads();
    for (int i = 0; i < kPlainTile; ++i) {
      for (int j = 0; j < 4; ++j)
        sums[j / 2][j % 2] += left[i][y + j / 2 * 16] * right[i][x + j % 2 * 16];
    }
    __syncthreads();
  }
  for (int j = 0; j < 4; ++j) {
    const int r = y + j / 2 * 16, c = x + j % 2 * 16;
    if (!p.out.has(r, c)) continue;
    float result = p.scale * sums[j / 2][j % 2];
    if (p.bias.data != nullptr) result += static_cast<float>(*p.bias.at(0, c));
    if (p.accumulate) result += static_cast<float>(*p.out.at(r, c));
    *p.out.at(r, c) = result;
  }
}

// For bf16: 2 × 4 warps, each with 64 × 32 sums on the tensor cores, and a ring of stages for the
// copies: three, or two on the GPUs that have less shared memory (sm_86, sm_89 and sm_120).
constexpr int kTile = 128, kDepth = 64, kMostStages = 3;
constexpr int kOperandSize = kTile * (kDepth + 8);  // The padding spreads rows over the banks.
constexpr int kStageBytes = 2 * kOperandSize * sizeof(Bf16);

// An operand's [tile, depth] piece, or [depth, tile] if kDeepRows.
template <bool kDeepRows>
struct Operand {
  static constexpr int kCols = kDeepRows ? kTile : kDepth, kPitch = kCols + 8;

  static __device__ void fetch(Bf16* to, Window<Bf16> from, int k) {
    from = kDeepRows ? from.from(k, 0) : from.from(0, k);
#pragma unroll
    for (int i = threadIdx.x * 8; i < kTile * kDepth; i += kThreads * 8) {
      const int r = i / kCols, c = i % kCols;
      if (from.has(r, c)) {
        __pipeline_memcpy_async(to + r * kPitch + c, from.at(r, c), 16);
      } else {
        *reinterpret_cast<uint4*>(to + r * kPitch + c) = {};
      }
    }
  }
  static __device__ const Bf16* at(const Bf16* piece, int place, int k) {
    return piece + (kDeepRows ? k * kPitch + place : place * kPitch + k);
  }
};

template <class Out, MatmulForm kForm>
__global__ void __launch_bounds__(kThreads, 2) tensor_kernel(Problem<Bf16, Out> p, int stages) {
  using namespace nvcuda::wmma;
  using A = Operand<kForm == MatmulForm::kAtB>;
  using B = Operand<kForm != MatmulForm::kABt>;
  extern __shared__ uint4 shared[];
  if (!p.template find_tile<kForm>(kTile)) return;
  const auto stage = [=](int step) {
    return reinterpret_cast<Bf16*>(shared) +
           (stages == kMostStages ? step % kMostStages : step % 2) * 2 * kOperandSize;
  };
  const int steps = ceil_div(kForm == MatmulForm::kAtB ? p.a.rows : p.a.cols, kDepth);
  const auto fetch = [&](int step) {
    if (step < steps) {
      A::fetch(stage(step), p.a, step * kDepth);
      B::fetch(stage(step) + kOperandSize, p.b, step * kDepth);
    }
    __pipeline_commit();
  };
  const int top = threadIdx.x / 128 * 64, left = threadIdx.x / 32 % 4 * 32;
  fragment<accumulator, 16, 16, 16, float> sums[4][2];
#pragma unroll
  for (int i = 0; i < 8; ++i) fill_fragment(sums[i / 2][i % 2], 0);

  for (int step = 0; step < stages - 1; ++step) fetch(step);
  for (int step = 0; step < steps; ++step) {
    __pipeline_wait_prior(stages - 2);
    __syncthreads();
    fetch(step + stages - 1);
#pragma unroll
    for (int k = 0; k < kDepth; k += 16) {
      fragment<matrix_b, 16, 16, 16, Bf16,
               std::conditional_t<kForm == MatmulForm::kABt, col_major, row_major>>
          b[2];
#pragma unroll
      for (int j = 0; j < 2; ++j)
        load_matrix_sync(b[j], B::at(stage(step) + kOperandSize, left + 16 * j, k), B::kPitch);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        fragment<matrix_a, 16, 16, 16, Bf16,
                 std::conditional_t<kForm == MatmulForm::kAtB, col_major, row_major>>
            a;
        load_matrix_sync(a, A::at(stage(step), top + 16 * i, k), A::kPitch);
#pragma unroll
        for (int j = 0; j < 2; ++j) mma_sync(sums[i][j], a, b[j], sums[i][j]);
      }
    }
  }

  // Through shared memory, so that rows are written whole.
  constexpr int kPitch = kTile + 4, N = 16 / sizeof(Out);
  static_assert(kTile * kPitch * sizeof(float) <= 2 * kStageBytes);
  float* result = reinterpret_cast<float*>(shared);
  __syncthreads();
#pragma unroll
  for (int i = 0; i < 8; ++i) {
    store_matrix_sync(result + (top + i / 2 * 16) * kPitch + left + i % 2 * 16, sums[i / 2][i % 2],
                      kPitch, mem_row_major);
  }
  __syncthreads();
#pragma unroll 4
  for (int i = threadIdx.x * N; i < kTile * kTile; i += kThreads * N) {
    const int r = i / kTile, c = i % kTile;
    if (!p.out.has(r, c)) continue;
    auto* out = reinterpret_cast<Packed<Out, N>*>(p.out.at(r, c));
    Floats<N> values = unpack(*reinterpret_cast<Packed<float, N>*>(result + r * kPitch + c));
    for (int j = 0; j < N; ++j) values[j] *= p.scale;
    if (p.bias.data != nullptr)
      values += unpack(*reinterpret_cast<Packed<Out, N>*>(p.bias.at(0, c)));
    if (p.accumulate) values += unpack(*out);
    *out = pack<Out>(values);
  }
}

// Calls launch.operator()<Out, kForm>(problem, blocks), with a block for each tile.
template <class In, class Launch>
void with_problem(const ops::Matmul& op, int tile, const Launch& launch) {
  const int groups = op.group_count();
  const auto with = [&]<class Out, MatmulForm kForm>() {
    const int64_t down =  // Each group may end in a part of a tile.
        kForm == MatmulForm::kAtB ? groups * ceil_div(op.a.cols, tile) : op.a.rows / tile + groups;
    launch.template operator()<Out, kForm>(
        Problem<In, Out>{window_of<In>(op.a), window_of<In>(op.b), window_of<Out>(op.out),
                         window_of<Out>(op.bias), op.groups.data<int32_t>(), groups, op.scale,
                         op.accumulate},
        down * ceil_div(op.out.cols, tile));
  };
  if (op.form == MatmulForm::kABt) with.template operator()<In, MatmulForm::kABt>();
  if (op.form == MatmulForm::kAB) with.template operator()<In, MatmulForm::kAB>();
  if (op.form == MatmulForm::kAtB) with.template operator()<float, MatmulForm::kAtB>();
}

}  // namespace

bool run_tensor_core_kernel(Device& device, const ops::Matmul& op) {
  if (!can_pack({op.a, op.b, op.out, op.bias}, 8)) return false;
  const int stages =
      std::min<int64_t>(kMostStages, device.generation().shared_memory / kStageBytes);
  with_problem<Bf16>(op, kTile,
                     [&]<class Out, MatmulForm kForm>(const Problem<Bf16, Out>& p, int64_t blocks) {
                       allow_shared(device, tensor_kernel<Out, kForm>, stages * kStageBytes);
                       tensor_kernel<Out, kForm>
                           <<<blocks, kThreads, stages * kStageBytes, device.stream()>>>(p, stages);
                     });
  return true;
}

void run_plain_kernel(Device& device, const ops::Matmul& op) {
  with_type(op.a.dtype, [&]<class In>() {
    with_problem<In>(op, kPlainTile,
                     [&]<class Out, MatmulForm kForm>(const Problem<In, Out>& p, int64_t blocks) {
                       plain_kernel<In, Out, kForm><<<blocks, kThreads, 0, device.stream()>>>(p);
                     });
  });
}

}  // namespace weft::cuda
