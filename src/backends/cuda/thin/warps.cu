// The thin matmul of all GPUs, for tiles of 8 or 16 rows, and for experts' groups.
//
// A block computes one tile of the result over a share of the depth, through a ring of stages in
// shared memory. The weight is the tensor cores' left operand, so as few as 8 rows fill an
// instruction. The copies have no hint for the cache, because CUDA 13.0 miscompiles one.

#include "backends/cuda/thin/matmul.h"
#include "backends/cuda/thin/tiling.cuh"
#include "backends/cuda/warp_tiles.cuh"

namespace weft::cuda::thin {
namespace {

constexpr int kRowBytes = 128;  // Within a panel of a tiles::Tile.

template <int kRows, int kCols, int kDepth, int kAcross, int kDeep>
struct Shape : Tiling<kRows, kCols, kDepth, kAcross, kDeep> {
  static constexpr int kStages = 4;

  struct Stage {
    tiles::Tile<kCols, kDepth> weight;
    tiles::Tile<kRows, kDepth> input;
  };
  static constexpr int kSharedBytes =
      std::max<int>(kStages * sizeof(Stage), TileSums::bytes(kDeep* kRows, kCols));
};

// The two sides of a matmul: [rows, depth] and [groups * outputs, depth].
struct Operands {
  Matrix<Bf16> input, weight;
  int depth;
};

struct Problem {
  Operands main, lora;
  Result result;
  Groups groups;
  Overlap overlap;
};

extern __shared__ uint4 thin_room[];

// Places in shared memory are offsets in bytes, to which a stage's own is added.
__device__ inline uint4& at_offset(int offset) {
  return *reinterpret_cast<uint4*>(reinterpret_cast<char*>(thin_room) + offset);
}
// The compiler must keep the result, and can't work it out again in each step.
__device__ inline int offset_of(const uint4& place) {
  int offset = reinterpret_cast<const char*>(&place) - reinterpret_cast<const char*>(thin_room);
  asm volatile("" : "+r"(offset));
  return offset;
}

// A thread's part in copying kRows rows of a matrix to one stage after another. A step takes so
// little time that its addresses must be ready.
template <class S, int kRows>
struct Copier {
  static constexpr int kRuns = S::kDepth / 8, kAtOnce = S::kThreads / kRuns;
  static_assert(S::kThreads % kRuns == 0);
  static constexpr int kCopies = (kRows + kAtOnce - 1) / kAtOnce;

  const Bf16* from[kCopies];
  int to[kCopies];

  static __device__ int row(int i) { return i * kAtOnce + threadIdx.x / kRuns; }
  static __device__ int col() { return threadIdx.x % kRuns * 8; }

  __device__ explicit Copier(tiles::Tile<kRows, S::kDepth>& first_stage) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) to[i] = offset_of(first_stage.at(row(i), col() / 8));
  }
  // A tile's row r will be the matrix's row_of(r).
  template <class RowOf>
  __device__ void aim(const Matrix<Bf16>& matrix, const RowOf& row_of) {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      from[i] = &matrix(row_of(row(i)), col());
      asm volatile("" : "+l"(from[i]));
    }
  }
  // Of the first `count` rows, the columns from `depth` on, with zeros from `end` on.
  __device__ void start(int stage, int count, int depth, int end) const {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (count >= kCopies * kAtOnce || row(i) < count)
        tiles::start_copy<16>(&at_offset(stage + to[i]), from[i] + depth, depth + col() < end);
    }
  }
};

// How a weight gets from global memory to the tensor cores. Nothing else knows its format.
template <class S>
class WeightReader {
 public:
  __device__ WeightReader(const Result& result, int group, typename S::Stage& first_stage)
      : result_(result),
        first_row_(group * result.parts() * result.width),
        copier_(first_stage.weight) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < S::kWarpRuns / 2; ++k) {
      operands_[k] = offset_of(first_stage.weight.at(
          warp_left<S>() + lane % 16, warp_share<S>() * S::kWarpRuns + 2 * k + lane / 16));
    }
  }

  __device__ void aim(const Operands& of) {
    copier_.aim(of.weight, [&](int col) { return row_of(col); });
  }
  __device__ void start_loading(int stage, int depth, int end) const {
    copier_.start(stage, S::kCols, depth, end);
  }
  // The warp's i-th 16 outputs by its k-th 16 of the depth, as the left operand of multiply_add.
  __device__ uint4 operand(int stage, int i, int k) const {
    return tiles::load_matrices<false>(at_offset(stage + operands_[k] + 16 * i * kRowBytes));
  }

 private:
  __device__ int row_of(int col) const { return first_row_ + output_at<S>(result_, col); }

  const Result& result_;
  int first_row_;
  Copier<S, S::kCols> copier_;
  int operands_[S::kWarpRuns / 2];
};

// The same for the input. A tile's missing rows hold anything, and their results aren't stored.
template <class S>
class InputReader {
 public:
  __device__ InputReader(const Rows& rows, typename S::Stage& first_stage)
      : rows_(rows), copier_(first_stage.input) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < S::kWarpRuns / 4; ++k) {
      operands_[k] = offset_of(
          first_stage.input.at(lane % 8, warp_share<S>() * S::kWarpRuns + 4 * k + lane / 8));
    }
  }

  __device__ void aim(const Operands& of) {
    copier_.aim(of.input, [&](int row) { return rows_.first + row; });
  }
  __device__ void start_loading(int stage, int depth, int end) const {
    copier_.start(stage, rows_.count, depth, end);
  }
  // The j-th 8 rows by the warp's k-th 32 of the depth: two right operands of multiply_add.
  __device__ uint4 operands(int stage, int j, int k) const {
    return tiles::load_matrices<false>(at_offset(stage + operands_[k] + 8 * j * kRowBytes));
  }

 private:
  Rows rows_;
  Copier<S, S::kRows> copier_;
  int operands_[S::kWarpRuns / 4];
};

template <class S>
__device__ void add_stage(WarpSums<S>& sums, const WeightReader<S>& weight,
                          const InputReader<S>& input, int stage) {
#pragma unroll
  for (int k = 0; k < S::kWarpRuns / 4; ++k) {
    uint4 inputs[S::kRows / 8];
#pragma unroll
    for (int j = 0; j < S::kRows / 8; ++j) inputs[j] = input.operands(stage, j, k);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int i = 0; i < S::kWarpCols / 16; ++i) {
        const uint4 left = weight.operand(stage, i, 2 * k + half);
#pragma unroll
        for (int j = 0; j < S::kRows / 8; ++j) {
          const uint4 x = inputs[j];
          tiles::multiply_add(sums.values[i][j], left,
                              half == 0 ? uint2{x.x, x.y} : uint2{x.z, x.w});
        }
      }
    }
  }
}

// The grid is the shares of the depth, by the tiles across, by the tiles down.
template <class S>
__global__ void __launch_bounds__(S::kThreads, 2) matmul_kernel(const __grid_constant__ Problem p) {
  constexpr int kStageBytes = sizeof(typename S::Stage),
                kLastStage = (S::kStages - 1) * kStageBytes;
  auto& first_stage = reinterpret_cast<typename S::Stage&>(thin_room);
  if (p.overlap.is_short) let_next_kernel_start();
  if (p.groups.starts != nullptr) await_earlier_kernels();
  const Rows rows = find_rows<S::kRows>(p.groups, blockIdx.z);
  if (p.groups.starts != nullptr && rows.count == 0) return;

  // LoRA's steps follow the main matmul's.
  const int main_steps = (p.main.depth + S::kDepth - 1) / S::kDepth;
  const int all_steps = main_steps + (p.lora.depth + S::kDepth - 1) / S::kDepth;
  const int first = blockIdx.x * all_steps / gridDim.x;
  const int last = (blockIdx.x + 1) * all_steps / gridDim.x;
  WeightReader<S> weight(p.result, rows.group, first_stage);
  InputReader<S> input(rows, first_stage);
  weight.aim(p.main);
  input.aim(p.main);
  int depth = first * S::kDepth, end = p.main.depth;
  // These steps of the weight are fetched while the earlier kernels run.
  const int early = p.overlap.is_settled ? min(min(first + S::kStages - 1, last), main_steps) : 0;
#pragma unroll 1
  for (int step = first; step < early; ++step)
    weight.start_loading((step - first) * kStageBytes, step * S::kDepth, end);

  WarpSums<S> sums;
  // The copies run kStages - 1 steps ahead of the arithmetic.
#pragma unroll 1
  for (int step = first, stage = 0; step < last + S::kStages - 1; ++step) {
    const bool multiplies = step >= first + S::kStages - 1;
    if (multiplies) {
      asm volatile("cp.async.wait_group %0;" ::"n"(S::kStages - 2) : "memory");
      __syncthreads();
    } else {
      await_earlier_kernels();  // Here, the loop's addresses are all worked out before it.
    }
    if (step < last) {
      if (depth >= end) {  // On to LoRA.
        weight.aim(p.lora);
        input.aim(p.lora);
        depth -= main_steps * S::kDepth;
        end = p.lora.depth;
      }
      input.start_loading(stage, depth, end);
      if (step >= early) weight.start_loading(stage, depth, end);
      depth += S::kDepth;
    }
    asm volatile("cp.async.commit_group;" ::: "memory");
    stage = stage < kLastStage ? stage + kStageBytes : 0;
    if (multiplies) add_stage(sums, weight, input, stage);
  }
  let_next_kernel_start();
  __syncthreads();
  const TileSums totals{reinterpret_cast<Packed<float, 4>*>(thin_room), S::kCols};
  sums.store(totals, rows.count);
  finish_tile(p.result, rows, totals);
}

// Narrow tiles make many blocks of a small matrix, and wide ones read the input least often.
using Narrow = Shape<8, 16, 256, 1, 4>;
using Wide = Shape<8, 64, 128, 4, 2>;
using Tall = Shape<16, 32, 128, 2, 2>;

// How many blocks a multiprocessor's shared memory holds.
template <class S>
int64_t resident(const Device& device) {
  return device.generation().shared_memory / (S::kSharedBytes + 1024);
}

// The depth is split until the blocks nearly fill the GPU. Room for one more on each multiprocessor
// is left to the next matmul, unless the blocks would be long.
template <class S>
int split_count(const Device& device, const ops::Matmul& op) {
  constexpr int kLongSteps = 12;
  if (!device.has_sm90_launches()) return 1;
  const int64_t steps = ceil_div(op.a.cols, S::kDepth);
  const auto filling = [&](int64_t each) {
    return std::clamp<int64_t>(each * device.multiprocessors() / tile_count<S>(op), 1, kMostSplits);
  };
  const int64_t most = std::min<int64_t>(resident<S>(device), 4), splits = filling(most - 1);
  return steps > kLongSteps * splits ? filling(most) : std::min(splits, ceil_div(steps, 2));
}

template <class S>
void launch_shape(Device& device, const ops::FusedMatmul& op) {
  const ops::Matmul& main = op.matmul;
  const Problem problem{{main.a, main.b, static_cast<int>(main.a.cols)},
                        {op.lora_a, op.lora_b, static_cast<int>(op.lora_a.cols)},
                        result_of(op),
                        groups_of(main),
                        overlap_of(device, op, main.b)};
  const int splits = split_count<S>(device, main);
  allow_shared(device, matmul_kernel<S>, S::kSharedBytes);
  launch_dependent(device, matmul_kernel<S>,
                   {dim3(splits, tiles_across<S>(main), tiles_down<S>(main)), S::kThreads,
                    S::kSharedBytes, splits},
                   problem);
}

// LoRA's x Aᵀ and a router's logits are such. Each tile of rows reads the weight again.
bool is_tiny(const Device& device, const ops::Matmul& op) {
  return op.a.rows <= kMostRows && tile_count<Narrow>(op) <= device.multiprocessors();
}

// A few waves of wide tiles would leave the GPU nearly idle during the last.
bool prefers_wide(const Device& device, const ops::Matmul& op) {
  const int64_t wave = resident<Wide>(device) * device.multiprocessors();
  const int64_t wide = tile_count<Wide>(op);
  return tile_count<Narrow>(op) > 3 * device.multiprocessors() && resident<Wide>(device) > 1 &&
         (wide <= wave || wide > 3 * wave);
}

}  // namespace

bool is_possible(const ops::FusedMatmul& op) {
  const ops::Matmul& main = op.matmul;
  if (main.form != ops::MatmulForm::kABt || main.a.dtype != DType::kBF16 ||
      (op.lora_a && (op.lora_form != main.form || main.scale != 1)) ||
      !can_pack({main.a, main.b, op.lora_a, op.lora_b}, 8) || !can_pack({main.out, main.bias}, 4))
    return false;
  const auto* after = std::get_if<ops::Activation>(&op.epilogue);
  if (after == nullptr) return !op.has_epilogue();
  return main.out.dtype == DType::kBF16 && can_pack({after->out}, 4) &&
         with_usual_activation(*after, [&]<Nonlinearity, bool>() {});
}

bool suits_warps(const Device& device, const ops::Matmul& op) {
  if (op.groups) return op.a.rows <= Tall::kRows * 3 / 4 * op.group_count();
  // Without clusters, few tiles would leave most of the GPU idle.
  if (!device.has_sm90_launches() && tiles_across<Narrow>(op) < device.multiprocessors() / 2)
    return false;
  return op.a.rows <= (device.generation().is_hopper() ? Narrow::kRows : Tall::kRows) ||
         is_tiny(device, op);
}

void multiply_with_warps(Device& device, const ops::FusedMatmul& op) {
  const ops::Matmul& main = op.matmul;
  const int64_t few_rows = main.groups ? Narrow::kRows / 2 * main.group_count() : Narrow::kRows;
  if (main.a.rows > few_rows && !is_tiny(device, main)) return launch_shape<Tall>(device, op);
  if (prefers_wide(device, main)) return launch_shape<Wide>(device, op);
  launch_shape<Narrow>(device, op);
}

}  // namespace weft::cuda::thin
