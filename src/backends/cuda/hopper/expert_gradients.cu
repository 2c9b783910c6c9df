// The gradients of experts' weights: for each group, aᵀ b over its own rows, in fp32.
//
// Tiles, stages and clusters are those of matmul_kernel.cuh. A tile is as deep as its group,
// so the groups are taken from the largest to the smallest, which gives the blocks even shares.

#include "backends/cuda/hopper/matmul.h"
#include "backends/cuda/hopper/matmul_tiles.cuh"

namespace weft::cuda::hopper {
namespace {

constexpr int kBoxRows = 16, kBoxCols = 32, kBoxBytes = 4 * kBoxRows * kBoxCols;  // Of the result.

constexpr int kMostGroups = 512;
// Only whole groups of four warps can give up registers, so the warp that fetches has three idle
// ones.
constexpr int kThreads = threads_with(3);

struct Gradients {
  CUtensorMap a, b, out;
  const int32_t* starts;
  int groups, rows, cols;  // The last two are of each group's result.
  bool accumulate;
};

struct DeepTile {
  int group, top, left;
  int first, depth;  // The group's rows.
  bool shares_b;
};

// The groups in their order, after all else in shared memory.
template <int kCols>
__device__ uint16_t& nth_group(Shared<kCols> shared, int n) {
  return in_room<uint16_t>(shared.barrier(0).address + 1024 + 2 * n);
}

template <int kCols>
__device__ void sort_groups(const Gradients& p, Shared<kCols> shared) {
  const auto size = [&](int group) { return p.starts[group + 1] - p.starts[group]; };
  for (int group = threadIdx.x; group < p.groups; group += kThreads) {
    const int own = size(group);
    int before = 0;
#pragma unroll 8
    for (int other = 0; other < p.groups; ++other) before += size(other) + (other < group) > own;
    nth_group(shared, before) = group;
  }
  __syncthreads();
}

template <int kCols, class Visitor>
__device__ void for_own_tiles(const Gradients& p, Shared<kCols> shared, const Visitor& visit) {
  const int down = ceil_div(p.rows, kRows), across = ceil_div(p.cols, kCols);
  const int pairs = ceil_div(down * across, 2), rank = rank_in_cluster();
  for (int index = blockIdx.x / 2; index < p.groups * pairs; index += gridDim.x / 2) {
    const int group = nth_group(shared, index / pairs), pair = index % pairs;
    const int first = __ldg(&p.starts[group]), depth = __ldg(&p.starts[group + 1]) - first;
    const auto [row, col] = in_bands(2 * pair + rank, down, across, 16);
    const bool shares_b = col == in_bands(2 * pair + 1 - rank, down, across, 16).y;
    if (depth > 0 || !p.accumulate)
      visit(DeepTile{group, row * kRows, col * kCols, first, depth, shares_b});
  }
}

template <int kCols>
__device__ void fetch_squares(const Gradients& p, Shared<kCols> shared) {
  const int rank = rank_in_cluster();
  Ring<Shared<kCols>::kStages> ring;
  for_own_tiles(p, shared, [&](DeepTile tile) {
    for (int row = tile.first; row < tile.first + tile.depth; row += kDepth, ring.advance()) {
      const Barrier filled = shared.filled(ring.stage);
      shared.emptied(ring.stage).wait(ring.parity ^ 1);
      filled.arrive_expecting(kBytesOfA + Shared<kCols>::kBytesOfB);
      for (int i = 0; i < kRows / 64; ++i)
        copy_box(p.a, row, tile.top + 64 * i, shared.a(ring.stage) + i * kSquareBytes, filled);
      for (int i = 0; i < kCols / 64; ++i) {
        const uint32_t to = shared.b(ring.stage) + i * kSquareBytes;
        if (!tile.shares_b) {
          copy_box(p.b, row, tile.left + 64 * i, to, filled);
        } else if (i % 2 == rank) {
          copy_box_to_both(p.b, row, tile.left + 64 * i, to, filled);
        }
      }
    }
  });
}

// By the four warps that multiply with this square. The last stage's further rows are the next
// group's.
__device__ void clear_rows_from(int first, uint32_t square) {
  for (int at = 128 * first + 16 * (threadIdx.x % 128); at < kSquareBytes; at += 16 * 128)
    in_room<uint4>(square + at) = {};
  publish_stores();
  sync_threads(1 + threadIdx.x / 128, 128);
}

// A warp's rows of a finished tile. The copy engine adds them to the result a box at a time, spread
// over the next tile's steps, since its loads would wait behind a long queue. Shared memory has
// room for half of them, and the rest wait in registers.
template <int kCols>
class Outbox {
 public:
  static constexpr int kBoxes = kCols / kBoxCols;

  __device__ Outbox(const Gradients& p, Shared<kCols> shared, int warp)
      : p_(p), room_(shared.result(0, 0) + warp * kBoxes / 2 * kBoxBytes) {}

  __device__ void put(const float (&sums)[kCols / 2], int group, int top, int left) {
    send_while([](int) { return true; });
    stage(sums);
#pragma unroll
    for (int i = 0; i < kCols / 4; ++i) waiting_[i] = sums[kCols / 4 + i];
    group_ = group, top_ = top, left_ = left, sent_ = 0;
  }
  // is_due(the number of boxes sent)
  template <class Condition>
  __device__ void send_while(const Condition& is_due) {
    for (; sent_ < kBoxes && is_due(sent_); ++sent_) {
      if (sent_ == kBoxes / 2) stage(waiting_);
      if (threadIdx.x % 32 > 0) continue;
      send_box(room_ + sent_ % (kBoxes / 2) * kBoxBytes, p_.out, group_, top_,
               left_ + sent_ * kBoxCols, p_.accumulate);
    }
  }

 private:
  __device__ void stage(const float* sums) const {
    const int lane = threadIdx.x % 32;
    await_sending();
    __syncwarp();
#pragma unroll
    for (int i = 0; i < kCols / 4; i += 2) {
      const int row = i / 2 % 2 * 8 + lane / 4, col = i / 4 * 8 % kBoxCols + lane % 4 * 2;
      in_room<float2>(room_ + i / 4 * 8 / kBoxCols * kBoxBytes + 128 * row +
                      (4 * col ^ 16 * (row % 8))) = {sums[i], sums[i + 1]};
    }
    publish_stores();
    __syncwarp();
  }

  const Gradients& p_;
  uint32_t room_;
  float waiting_[kCols / 4] = {};
  int group_ = 0, top_ = 0, left_ = 0, sent_ = kBoxes;
};

template <int kCols>
__device__ void multiply_down(const Gradients& p, Shared<kCols> shared, int warp, int lane) {
  Ring<Shared<kCols>::kStages> ring;
  Outbox<kCols> outbox(p, shared, warp);
  for_own_tiles(p, shared, [&](DeepTile tile) {
    float sums[kCols / 2] = {};
    for (int left = tile.depth; left > 0; left -= kDepth, ring.advance()) {
      const uint32_t square = shared.a(ring.stage) + warp / 4 * kSquareBytes;
      shared.filled(ring.stage).wait(ring.parity);
      if (left < kDepth) clear_rows_from(left, square);
      const uint64_t a = describe_operand(square, kSquareBytes);
      const uint64_t b = describe_operand(shared.b(ring.stage), kSquareBytes);
      start_batch(
          [&] {
#pragma unroll
            for (int i = 0; i < kDepth / 16; ++i)
              multiply_add<kCols, DType::kBF16, true, true>(sums, a + 128 * i, b + 128 * i, 1);
          },
          sums);
      outbox.send_while(
          [&](int sent) { return sent * tile.depth <= (outbox.kBoxes + 1) * (tile.depth - left); });
      await_batches(sums);
      if (lane < 2) shared.emptied(ring.stage).arrive_in_block(lane);
    }
    if (const int top = tile.top + warp * kBoxRows; top < p.rows)
      outbox.put(sums, tile.group, top, tile.left);
  });
  outbox.send_while([](int) { return true; });
  await_sending();
}

template <int kCols>
__global__ void __launch_bounds__(kThreads, 1)
    gradients_kernel(const __grid_constant__ Gradients p) {
  const Shared<kCols> shared{kept_by_warp(start_of_room())};
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  if (threadIdx.x == 0) shared.init_barriers(1);
  sync_cluster();
  take_turn();
  sort_groups(p, shared);
  if (warp < kMultipliers) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    multiply_down(p, shared, warp, lane);
  } else {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (warp == kMultipliers && is_elected()) fetch_squares(p, shared);
  }
  sync_cluster();  // The other block still signals this one's barriers.
}

template <int kCols>
void launch_gradients(Device& device, const Gradients& problem) {
  launch_in_pairs(device, gradients_kernel<kCols>, kThreads,
                  Shared<kCols>::kBytes + 2 * kMostGroups, problem);
}

}  // namespace

bool multiply_down_groups(Device& device, const ops::Matmul& op) {
  if (!device.info().fuses || op.form != ops::MatmulForm::kAtB || op.a.dtype != DType::kBF16 ||
      op.scale != 1 || op.bias || op.group_count() > kMostGroups ||
      !can_pack({op.a, op.b, op.out}, 8))
    return false;
  const Gradients problem{map_of(op.a, kDepth),
                          map_of(op.b, kDepth),
                          map_of(op.out, kBoxRows, op.group_count()),
                          op.groups.data<int32_t>(),
                          static_cast<int>(op.group_count()),
                          static_cast<int>(op.a.cols),
                          static_cast<int>(op.b.cols),
                          op.accumulate};
  const bool is_narrow =
      kHalfTileTime * ceil_div(op.b.cols, kHalfTile) < ceil_div(op.b.cols, kFullTile);
  (is_narrow ? launch_gradients<kHalfTile> : launch_gradients<kFullTile>)(device, problem);
  return true;
}

}  // namespace weft::cuda::hopper
