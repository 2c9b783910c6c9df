// The gradients of experts' weights: for each group, aᵀ b over its own rows, in fp32.
//
// A block makes one 128 × 128 tile, with four warps that multiply and one that starts the copies.
// Groups differ in depth, so tiles are left to the device's own scheduler, and the blocks that share
// a multiprocessor fill each other's pauses. The L2 cache can't feed tiles this small one by one, so
// up to 2 × 2 of them form a cluster, which fetches each operand once.

#include "backends/cuda/hopper/instructions.cuh"
#include "backends/cuda/hopper/matmul.h"
#include "backends/cuda/hopper/tensor_map.cuh"
#include "backends/cuda/kernel.cuh"

namespace weft::cuda::hopper {
namespace {

constexpr int kSide = 128;
constexpr int kStages = 3;
constexpr int kStageBytes = 4 * kSquareBytes;  // Two squares of a, and then two of b.
constexpr int kResultPitch = 4 * (kSide + 8);  // The padding spreads rows over the banks.
constexpr int kSharedBytes = kStages * kStageBytes + 2048;
static_assert(kSide * kResultPitch <= kStages * kStageBytes, "The result takes the stages' place.");

struct Gradients {
  CUtensorMap a, b;
  Matrix<float> out;
  const int32_t* starts;
  int rows, cols;  // Of each group's result.
  int down, across;  // A cluster's tiles.
  bool accumulate;
};

// Step s of the depth takes stage s % kStages.
struct Stages {
  uint32_t base;

  __device__ uint32_t of(int step) const { return base + step % kStages * kStageBytes; }
  __device__ Barrier filled(int step) const {
    return {base + kStages * kStageBytes + step % kStages * 8};
  }
  __device__ Barrier emptied(int step) const { return {filled(step).address + kStages * 8}; }
};

// A block's part of the work.
struct Share {
  int top, left;
  int first, depth;  // Its group's rows.
  int y, x;          // Its place in the cluster.
};

__device__ void fetch_squares(const Gradients& p, Stages stages, Share own) {
  const int same_row = ((1 << p.across) - 1) << (own.y * p.across);
  const int same_column = (p.down == 2 ? 1 | 1 << p.across : 1) << own.x;
  for (int step = 0; step * kDepth < own.depth; ++step) {
    const int row = own.first + step * kDepth;
    const Barrier filled = stages.filled(step);
    stages.emptied(step).wait((step / kStages + 1) % 2);
    filled.arrive_expecting(kStageBytes);
    for (int i = own.x; i < 2; i += p.across)
      multicast_box(p.a, row, own.top + 64 * i, stages.of(step) + i * kSquareBytes, filled, same_row);
    for (int i = own.y; i < 2; i += p.down) {
      multicast_box(p.b, row, own.left + 64 * i, stages.of(step) + (2 + i) * kSquareBytes, filled,
                    same_column);
    }
  }
}

// The last stage's further rows are the next group's.
__device__ void clear_rows_from(int first, uint32_t stage) {
  for (int at = 128 * first + 16 * threadIdx.x; at < kSquareBytes; at += 16 * kSide) {
    for (int square = 0; square < 4; ++square)
      in_room<uint4>(stage + square * kSquareBytes + at) = {};
  }
  publish_stores();
  sync_threads(1, kSide);
}

__global__ void __launch_bounds__(kSide + 32, 2)
    gradients_kernel(const __grid_constant__ Gradients p) {
  const Stages stages{start_of_room()};
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  take_turn();
  const int group = blockIdx.y, first = p.starts[group], depth = p.starts[group + 1] - first;
  if (depth == 0 && p.accumulate) return;
  const int blocks = p.down * p.across;
  const int y = rank_in_cluster() / p.across, x = rank_in_cluster() % p.across;
  const int2 place = in_bands(blockIdx.x / blocks, ceil_div(p.rows, p.down * kSide),
                              ceil_div(p.cols, p.across * kSide), 4);
  const int top = (place.x * p.down + y) * kSide, left = (place.y * p.across + x) * kSide;
  if (threadIdx.x == 0) {
    for (int step = 0; step < kStages; ++step) {
      stages.filled(step).init(1);
      stages.emptied(step).init(blocks * kSide / 32);
    }
    publish_barriers();
  }
  sync_cluster();
  if (warp == kSide / 32) {
    if (lane == 0) fetch_squares(p, stages, {top, left, first, depth, y, x});
    return;
  }

  float sums[128] = {};  // Two halves of 64 rows.
  for (int step = 0; step * kDepth < depth; ++step) {
    stages.filled(step).wait(step / kStages % 2);
    if (depth - step * kDepth < kDepth) clear_rows_from(depth % kDepth, stages.of(step));
    begin_wgmma(sums);
#pragma unroll
    for (int i = 0; i < kDepth / 16; ++i) {
      const auto square = [&](int which) {
        return describe_operand(stages.of(step) + which * kSquareBytes, kSquareBytes) + 128 * i;
      };
      multiply_add<128, DType::kBF16, true, true, 0>(sums, square(0), square(2), 1);
      multiply_add<128, DType::kBF16, true, true, 64>(sums, square(1), square(2), 1);
    }
    await_wgmma(sums);
    // A block that will fetch no more may have ended, so it isn't told.
    if (lane < blocks && (step + kStages) * kDepth < depth)
      stages.emptied(step).arrive_in_block(lane);
  }

  // Through shared memory, from where each thread sends one row.
  sync_threads(1, kSide);
#pragma unroll
  for (int i = 0; i < 128; i += 2) {
    const int row = i / 64 * 64 + 16 * warp + i / 2 % 2 * 8 + lane / 4;
    const int col = i % 64 / 4 * 8 + lane % 4 * 2;
    in_room<float2>(stages.base + row * kResultPitch + 4 * col) = {sums[i], sums[i + 1]};
  }
  publish_stores();
  sync_threads(1, kSide);
  if (top + threadIdx.x >= p.rows || left >= p.cols) return;
  send_floats(stages.base + threadIdx.x * kResultPitch,
              &p.out(int64_t{group} * p.rows + top + threadIdx.x, left),
              4 * min(kSide, p.cols - left), p.accumulate);
}

// Along one side of a cluster. An odd tile gets an empty partner, unless that wastes too much.
int tiles_together(int64_t side) {
  const int64_t tiles = ceil_div(side, kSide);
  return tiles % 2 == 0 || tiles > 8 ? 2 : 1;
}

}  // namespace

bool multiply_down_groups(Device& device, const ops::Matmul& op) {
  if (!device.info().fuses || op.form != ops::MatmulForm::kAtB || op.a.dtype != DType::kBF16 ||
      op.scale != 1 || op.bias || !can_pack({op.a, op.b, op.out}, 8))
    return false;
  const int down = tiles_together(op.a.cols), across = tiles_together(op.b.cols);
  const Gradients problem{map_of(op.a, kDepth),
                          map_of(op.b, kDepth),
                          op.out,
                          op.groups.data<int32_t>(),
                          static_cast<int>(op.a.cols),
                          static_cast<int>(op.b.cols),
down, across, op.accumulate};
  const int64_t clusters = ceil_div(op.a.cols, down * kSide) * ceil_div(op.b.cols, across * kSide);
  allow_shared(device, gradients_kernel, kSharedBytes);
  launch_dependent(
      device, gradients_kernel,
      {dim3(clusters * down * across, op.group_count()), kSide + 32, kSharedBytes, down * across},
      problem);
  return true;
}

}  // namespace weft::cuda::hopper
