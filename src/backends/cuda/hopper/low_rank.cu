// The matmuls of LoRA's backward, which multiply a wide matrix by thin ones. Reading the wide
// matrix is all that they cost, so it is read once, and by every multiprocessor.
//
// A block goes down part of a strip of the wide matrix, a tile at a time. The sums down the columns
// stay in its registers until the end. Those across the rows are done with after each tile. Other
// blocks have the rest of both sums, so they meet in atomic additions.

#include "backends/cuda/hopper/matmul.h"
#include "backends/cuda/warp_tiles.cuh"
#include "core/units.h"

namespace weft::cuda::hopper {
namespace {

using tiles::kBlockRows, tiles::kBlockThreads, tiles::kWarpRows, tiles::Region;

constexpr int kStripCols = 256, kWarpCols = 64;
constexpr int kMostAdapters = 4;              // In one launch.
constexpr int64_t kMostSumBytes = 32 * kMiB;  // The workspace that cuBLAS has anyway.

using WideTile = tiles::Tile<kBlockRows, kStripCols>;

// A row has an odd number of runs of 8 values, against bank conflicts.
template <int kRows, int kRank>
struct ThinTile {
  uint4 runs[kRows][kRank / 8 + 1];

  __device__ void start_loading(const Region& from) {
    for (int i = threadIdx.x; i < kRows * kRank / 8; i += kBlockThreads) {
      const int row = i / (kRank / 8), run = i % (kRank / 8);
      tiles::start_copy<16>(&runs[row][run], from.at(row, run), from.has(row, run));
    }
  }
  // sums += left · the 16 rows from `first` on.
  __device__ void multiply_add(tiles::Sums<kRank>& sums, uint4 left, int first) const {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int run = 0; run < kRank / 8; run += 2) {
      const uint4 right = tiles::load_matrices<true>(runs[first + lane % 16][run + lane / 16]);
      tiles::multiply_add(sums.values[run], left, {right.x, right.y});
      tiles::multiply_add(sums.values[run + 1], left, {right.z, right.w});
    }
  }
};

// Adds a warp's sums to the 16 rows of `to` from `first` on, or to its columns if kTransposed.
template <bool kTransposed, int kRank>
__device__ void add_atomically(const tiles::Sums<kRank>& sums, Matrix<float> to, int first,
                               int count, int rank) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < kRank / 4; ++i) {
    const int row = first + i % 2 * 8 + lane / 4, col = i / 2 * 8 + lane % 4 * 2;
    const float2 pair = {sums.values[i / 2][i % 2 * 2], sums.values[i / 2][i % 2 * 2 + 1]};
    if (row >= count || col >= rank) continue;
    if constexpr (kTransposed) {
      atomicAdd(&to(col, row), pair.x);
      atomicAdd(&to(col + 1, row), pair.y);
    } else {
      atomicAdd(reinterpret_cast<float2*>(&to(row, col)), pair);
    }
  }
}

// For B, down += wideᵀ · thin and across += wide · b. For A, down += thinᵀ · wide.
enum class Factor : uint8_t { kA, kB };

struct ThinProducts {
  Region wide, thin, b;
  Matrix<float> down = Tensor(), across = Tensor();

  __host__ __device__ int strips() const { return ceil_div(wide.cols, kStripCols); }
};

struct Adapters {
  ThinProducts each[kMostAdapters];
};

template <Factor kFactor, int kRank>
struct Staged {
  WideTile wide[2];
  ThinTile<kBlockRows, kRank> thin[2];
  ThinTile<kFactor == Factor::kB ? kStripCols : 1, kRank> b;
};

__device__ Region from_corner(const Region& whole, int row, int col) {
  return {whole.data + row * whole.stride + col, whole.stride, whole.rows - row, whole.cols - col};
}

template <Factor kFactor, int kRank>
__global__ void __launch_bounds__(kBlockThreads)
    low_rank_kernel(const __grid_constant__ Adapters adapters, int rows_of_block) {
  extern __shared__ uint4 staged_runs[];
  auto& staged = reinterpret_cast<Staged<kFactor, kRank>&>(staged_runs);
  int index = 0, strip = blockIdx.x;
  while (strip >= adapters.each[index].strips()) strip -= adapters.each[index++].strips();
  const ThinProducts p = adapters.each[index];
  const int warp = threadIdx.x / 32, lane = threadIdx.x % 32, left = strip * kStripCols;
  const int begin = blockIdx.y * rows_of_block, end = min(begin + rows_of_block, p.wide.rows);
  const auto start_loading = [&](int top, int stage) {
    staged.wide[stage].start_loading(from_corner(p.wide, top, left));
    staged.thin[stage].start_loading(from_corner(p.thin, top, 0));
  };

  take_turn();
  start_loading(begin, 0);
  if constexpr (kFactor == Factor::kB) staged.b.start_loading(from_corner(p.b, left, 0));
  tiles::Sums<kRank> down[kWarpCols / 16];
  for (int top = begin, stage = 0; top < end; top += kBlockRows, stage ^= 1) {
    tiles::finish_copies();
    if (top + kBlockRows < end) start_loading(top + kBlockRows, stage ^ 1);
    WideTile& wide = staged.wide[stage];
    if constexpr (kFactor == Factor::kB) {
      tiles::Sums<kRank> across;
#pragma unroll
      for (int run = 0; run < kStripCols / 8; run += 2) {
        const uint4& own = wide.at(warp * kWarpRows + lane % 16, run + lane / 16);
        staged.b.multiply_add(across, tiles::load_matrices<false>(own), 8 * run);
      }
      add_atomically<false>(across, p.across, top + warp * kWarpRows, end, p.thin.cols);
    }
#pragma unroll
    for (int row = 0; row < kBlockRows; row += 16) {
#pragma unroll
      for (int i = 0; i < kWarpCols / 16; ++i) {
        const uint4& own =
            wide.at(row + lane / 16 * 8 + lane % 8, warp * kWarpCols / 8 + 2 * i + lane / 8 % 2);
        staged.thin[stage].multiply_add(down[i], tiles::load_matrices<true>(own), row);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kWarpCols / 16; ++i) {
    add_atomically<kFactor == Factor::kA>(down[i], p.down, left + warp * kWarpCols + 16 * i,
                                          p.wide.cols, p.thin.cols);
  }
}

// Taller blocks make fewer atomic additions, so there are no more than run at once.
template <Factor kFactor, int kRank>
void launch_low_rank(Device& device, const Adapters& adapters) {
  constexpr int kBlocksEach = 2;  // That fit in a multiprocessor's shared memory.
  int strips = 0;
  for (const ThinProducts& products : adapters.each) strips += products.strips();
  const int rows = adapters.each[0].wide.rows;
  const int pieces = std::max(kBlocksEach * device.multiprocessors() / strips, 1);
  const int rows_of_block = round_up(ceil_div(rows, pieces), kBlockRows);
  constexpr int kBytes = sizeof(Staged<kFactor, kRank>);
  allow_shared(device, low_rank_kernel<kFactor, kRank>, kBytes);
  launch_dependent(device, low_rank_kernel<kFactor, kRank>,
                   {dim3(strips, ceil_div(rows, rows_of_block)), kBlockThreads, kBytes}, adapters,
                   rows_of_block);
}

Region region_of(const Tensor& t) {
  return {t.data<Bf16>(), t.stride, static_cast<int>(t.rows), static_cast<int>(t.cols)};
}

bool has_thin_kernel(const Device& device, const ops::Matmul& op) {
  return device.info().fuses && !device.is_deterministic() && op.a.dtype == DType::kBF16 &&
         !op.groups && can_pack({op.a, op.b, op.out}, 8);
}

}  // namespace

bool add_few_rows(Device& device, const ops::Matmul& op) {
  const int64_t rank = op.out.rows;
  if (op.form != ops::MatmulForm::kAtB || rank > 48 || op.out.dtype != DType::kF32 ||
      !op.accumulate || op.scale != 1 || op.bias || !has_thin_kernel(device, op))
    return false;
  const auto launch = rank <= 16   ? launch_low_rank<Factor::kA, 16>
                      : rank <= 32 ? launch_low_rank<Factor::kA, 32>
                                   : launch_low_rank<Factor::kA, 48>;
  launch(device, {{{.wide = region_of(op.b), .thin = region_of(op.a), .down = op.out}}});
  return true;
}

bool low_rank_backward(Device& device, const ops::LowRankBackward& op) {
  const int64_t tokens = op.low_rank.rows, ranks = op.low_rank.cols;
  const int64_t bytes = tokens * ranks * sizeof(float);
  if (op.blocks.size() > kMostAdapters || bytes > kMostSumBytes) return false;
  const Tensor sums = Tensor::borrow(device.workspace(bytes), DType::kF32, tokens, ranks);
  Adapters adapters{};
  int64_t most_rank = 0;
  for (size_t i = 0; i < op.blocks.size(); ++i) {
    const auto& [first_output, first_rank, grad_b] = op.blocks[i];
    const ops::Matmul of_b = op.gradient_of_b(op.blocks[i]);
    if (!has_thin_kernel(device, of_b)) return false;
    const Tensor b = op.b.slice_rows(first_output, grad_b.rows).slice_cols(first_rank, grad_b.cols);
    adapters.each[i] = {region_of(of_b.a), region_of(of_b.b), region_of(b), grad_b,
                        sums.slice_cols(first_rank, grad_b.cols)};
    most_rank = std::max(most_rank, grad_b.cols);
  }
  if (most_rank > 32 || !can_pack({op.b}, 8)) return false;

  dispatch(device, ops::Fill{sums});
  (most_rank <= 16 ? launch_low_rank<Factor::kB, 16> : launch_low_rank<Factor::kB, 32>)(device,
                                                                                        adapters);
  dispatch(device, ops::Copy{.in = sums, .out = op.low_rank, .scale = op.scale});
  return true;
}

}  // namespace weft::cuda::hopper
