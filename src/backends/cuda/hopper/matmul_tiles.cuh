#pragma once

// How Hopper's matmuls divide their work: tiles among the blocks, and a block's shared memory.

#include "backends/cuda/fp8.cuh"
#include "backends/cuda/hopper/instructions.cuh"
#include "backends/cuda/hopper/tensor_map.cuh"

namespace weft::cuda::hopper {

using fp8::Pack, fp8::Rows;

constexpr int kRows = 128;  // Of a tile, which has one of three widths.
constexpr int kFullTile = 256, kMiddleTile = 192, kHalfTile = 128;
constexpr double kHalfTileTime = 0.63;  // As a share of a full one's.
constexpr int kMultipliers = 8;         // Warps.
// With seven finishers, a block starts with too few registers for the widest instruction, and two
// of half the width run 7% slower. That pays up to an epilogue's kLongerThan steps of depth.
constexpr int kFewFinishers = 3, kManyFinishers = 7;
constexpr int threads_with(int finishers) { return 32 * (kMultipliers + finishers + 1); }

constexpr int kBytesOfA = 2 * kRows * kDepth;

// A linear layer's forward or its input's gradient. In the second, the depth runs down the rows of
// a bf16 b, as LoRA's always is. An fp8 weight has a transposed copy for that instead.
template <bool kBackward_, bool kFp8_>
struct Form {
  static constexpr bool kBackward = kBackward_, kFp8 = kFp8_, kDepthDownB = kBackward && !kFp8;
  static constexpr DType kA = !kFp8 ? DType::kBF16 : kBackward ? DType::kE5M2 : DType::kE4M3;
};

template <int kCols>
struct Shared {
  static constexpr int kStages = kCols == kFullTile ? 3 : kCols == kMiddleTile ? 4 : 6;
  static constexpr int kBytesOfB = 2 * kCols * kDepth, kResultBytes = 2 * kRows * kCols;
  static constexpr int kBytes = kStages * (kBytesOfA + kBytesOfB) + kResultBytes + 2048;

  uint32_t base;

  __device__ uint32_t a(int stage) const { return base + stage * (kBytesOfA + kBytesOfB); }
  __device__ uint32_t b(int stage) const { return a(stage) + kBytesOfA; }
  // A run of 8 values of the finished tile. Runs are shuffled within a row, against bank conflicts.
  __device__ uint32_t result(int row, int run) const {
    return a(kStages) + row * 2 * kCols + (run ^ (row & 7)) * 16;
  }
  __device__ Pack load_result(int row, int run) const {
    const uint4 raw = in_room<uint4>(result(row, run));
    return reinterpret_cast<const Pack&>(raw);
  }
  __device__ Barrier barrier(int index) const { return {a(kStages) + kResultBytes + 8 * index}; }
  __device__ Barrier filled(int stage) const { return barrier(stage); }
  __device__ Barrier emptied(int stage) const { return barrier(kStages + stage); }
  __device__ Barrier result_filled() const { return barrier(2 * kStages); }
  __device__ Barrier result_emptied() const { return barrier(2 * kStages + 1); }

  __device__ void init_barriers(int finishers) const {
    for (int stage = 0; stage < kStages; ++stage) {
      filled(stage).init(1);
      emptied(stage).init(2 * kMultipliers);
    }
    result_filled().init(kMultipliers);
    result_emptied().init(finishers);
    publish_barriers();
  }
};

template <int kStages>
struct Ring {
  int stage = 0;
  uint32_t parity = 0;

  __device__ void advance() {
    if (++stage == kStages) stage = 0, parity ^= 1;
  }
};

struct Problem {
  CUtensorMap a, b, lora_a, lora_b;
  Rows bias;
  const int32_t* starts;  // Of the groups. Null for one that has all the rows.
  int groups;
  int rows_of_b, rows_of_lora_b;  // For each group.
  int rows, width;                // Of the result, or of each of its parts.
  int steps;                      // Stages for a tile, before the adapter's.
  int lora_depth;
  int band;                        // See in_bands().
  float scale;                     // Only half tiles apply it.
  const float *a_scale, *b_scale;  // In fp8.
};

// What it has beyond `rows` may be the next group's, and is computed but not stored.
struct Tile {
  int group, top, left, rows;
  bool shares_b;  // With the cluster's other block.
};

// This block's tiles, which cover kWidth columns of each part. The two blocks move in step, so an
// odd number of tiles is followed by one that lies right of the result.
template <int kWidth>
class OwnTiles {
 public:
  __device__ explicit OwnTiles(const Problem& p) : p_(p) {}

  // One with no rows comes after the last.
  __device__ Tile next() {
    const int across = ceil_div(p_.width, kWidth), rank = rank_in_cluster();
    const auto down = [&] { return ceil_div(end_ - begin_, kRows); };
    while (pair_ >= ceil_div(down() * across, 2)) {
      pair_ -= ceil_div(down() * across, 2);
      if (++group_ == p_.groups) return {};
      begin_ = end_;
      end_ = p_.starts != nullptr ? __ldg(&p_.starts[group_ + 1]) : p_.rows;
    }
    const auto [row, col] = in_bands(2 * pair_ + rank, down(), across, p_.band);
    const bool shares_b = col == in_bands(2 * pair_ + 1 - rank, down(), across, p_.band).y;
    const int top = begin_ + row * kRows;
    pair_ += gridDim.x / 2;
    return {group_, top, col * kWidth, min(kRows, end_ - top), shares_b};
  }

 private:
  const Problem& p_;
  int pair_ = blockIdx.x / 2, group_ = -1, begin_ = 0, end_ = 0;
};

template <int kWidth, class Visitor>
__device__ void for_own_tiles(const Problem& p, const Visitor& visit) {
  OwnTiles<kWidth> tiles(p);
  for (Tile tile = tiles.next(); tile.rows > 0; tile = tiles.next()) visit(tile);
}

// A block on each multiprocessor, in clusters of two.
template <class Kernel, class... Arguments>
void launch_in_pairs(Device& device, Kernel kernel, int threads, int bytes,
                     const Arguments&... arguments) {
  allow_shared(device, kernel, bytes);
  launch_dependent(device, kernel,
                   {dim3(device.multiprocessors() / 2 * 2), dim3(threads), bytes, 2}, arguments...);
}

}  // namespace weft::cuda::hopper
