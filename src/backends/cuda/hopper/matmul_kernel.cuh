#pragma once

// A bf16 or fp8 matmul with LoRA's matmul as further steps along k, and an
// epilogue.
//
// A block stays on its multiprocessor and takes one 128 × 256 tile after another. One warp starts
// the copies into a ring of stages, eight multiply, and three or seven finish the tile before,
// which the multipliers left in shared memory. So the epilogue's traffic runs beside the
// arithmetic. The two blocks of a cluster take tiles that follow each other down a column, and each
// fetches half of b for both. Where a column ends between them, each fetches its own. A result that
// is narrow, or would leave many blocks idle, gets narrower tiles. Experts' groups are
// tiled one after another, each from its own first row.

#include "backends/cuda/hopper/epilogue.cuh"
#include "backends/cuda/hopper/instructions.cuh"
#include "backends/cuda/hopper/tensor_map.cuh"
#include "core/units.h"

namespace weft::cuda::hopper {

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

template <class F, int kParts, int kCols>
__device__ void fetch_operands(const Problem& p, Shared<kCols> shared) {
  constexpr int kBytesOfB = Shared<kCols>::kBytesOfB;
  const int rank = rank_in_cluster();
  Ring<Shared<kCols>::kStages> ring;
  for_own_tiles<kCols / kParts>(p, [&](Tile tile) {
    for (int step = 0; step < p.steps + ceil_div(p.lora_depth, kDepth); ++step, ring.advance()) {
      const bool lora = step >= p.steps;
      const int depth = (lora ? step - p.steps : step) * kDepth;
      const int first = tile.group * (lora ? p.rows_of_lora_b : p.rows_of_b);
      const CUtensorMap& b = lora ? p.lora_b : p.b;
      const Barrier filled = shared.filled(ring.stage);
      const auto copy_b = [&](int row, int col, uint32_t to) {
        if (tile.shares_b) return multicast_box(b, row, col, to, filled, 0b11);
        copy_box(b, row, col, to, filled);
      };
      const auto fetch_half_of_b = [&](int half) {
        const uint32_t to = shared.b(ring.stage);
        if (F::kDepthDownB || (F::kBackward && lora)) {
          // A depth past the group's own meets zeros in a.
          for (int square = half; square < kCols / 64; square += 2)
            copy_b(first + depth, tile.left + 64 * square, to + square * kSquareBytes);
        } else {
          const int col = tile.left + half * (kParts == 2 ? p.width : kCols / 2);
          copy_b(first + col, depth, to + half * kBytesOfB / 2);
        }
      };
      shared.emptied(ring.stage).wait(ring.parity ^ 1);
      filled.arrive_expecting(kBytesOfA + kBytesOfB);
      copy_box(lora ? p.lora_a : p.a, tile.top, depth, shared.a(ring.stage), filled);
      fetch_half_of_b(rank);
      if (!tile.shares_b) fetch_half_of_b(1 - rank);
    }
  });
}

template <class F, int kParts, bool kHalves, int kCols>
__device__ void multiply_tiles(const Problem& p, Shared<kCols> shared, int warp, int lane) {
  Ring<Shared<kCols>::kStages> ring;
  uint32_t parity = 0;
  float sums[kCols / 2];
  // The shuffle keeps the compiler from loading them again for each tile.
  const float scale =
      F::kFp8 ? __shfl_sync(kAllLanes, p.scale * *p.a_scale * *p.b_scale, 0) : p.scale;
  // Adds the i-th 32 bytes of the stage's depth. Descriptors count in 16 bytes.
  const auto add_slice = [&]<class Of>(Of, int i, int accumulate) {
    constexpr bool kDepthDownB = Of::kDepthDownB;
    const uint64_t a = describe_operand(shared.a(ring.stage) + warp / 4 * kSquareBytes) + 2 * i;
    const uint64_t b = describe_operand(shared.b(ring.stage), kDepthDownB ? kSquareBytes : 16) +
                       (kDepthDownB ? 128 : 2) * i;
    multiply_add<kHalves ? kHalfTile : kCols, Of::kA, false, kDepthDownB>(sums, a, b, accumulate);
    if constexpr (kHalves) {
      multiply_add<kHalfTile, Of::kA, false, kDepthDownB, 64>(
          sums, a, b + Shared<kCols>::kBytesOfB / 32, accumulate);
    }
  };
  const auto with_stage = [&](const auto& multiply) {
    shared.filled(ring.stage).wait(ring.parity);
    multiply();
    if (lane < 2) shared.emptied(ring.stage).arrive_in_block(lane);
    ring.advance();
  };
  OwnTiles<kCols / kParts> tiles(p);
  for (int rows = tiles.next().rows; rows > 0;) {
    // Warps whose rows all lie past the end only pass the stages on, which saves time and power.
    const int steps = warp / 4 * kRows / 2 < rows ? p.steps : 0;
    for (int step = steps; step < p.steps; ++step) with_stage([] {});
    if (steps == 0) rows = tiles.next().rows;
    for (int step = 0; step < steps; ++step) {
      with_stage([&] {
        start_batch(
            [&] {
#pragma unroll
              for (int i = 0; i < kDepth / 16; ++i) add_slice(F(), i, i > 0 ? 1 : step);
            },
            sums);
        if (step == 0) rows = tiles.next().rows;  // Its divisions are slow.
        await_batches(sums);
      });
    }
    if (F::kFp8 || kCols == kHalfTile) {
#pragma unroll
      for (float& sum : sums) sum *= scale;
    }
    for (int left = p.lora_depth; left > 0; left -= kDepth) {
      with_stage([&] {
#pragma unroll 1
        for (int i = 0; 16 * i < min(left, kDepth); ++i) {
          start_batch([&] { add_slice(Form<F::kBackward, false>(), i, 1); }, sums);
          await_batches(sums);
        }
      });
    }
    shared.result_emptied().wait(parity ^= 1);
#pragma unroll
    for (int i = 0; i < kCols / 16; ++i) {
      const Pack values = pack<Bf16>(reinterpret_cast<const Floats<8>&>(sums[8 * i]));
      store_matrices(shared.result(16 * warp + lane % 16, 2 * i + lane / 16),
                     reinterpret_cast<const uint4&>(values));
    }
    __syncwarp();
    if (lane == 0) shared.result_filled().arrive();
  }
}

// A warp takes as many whole rows at a time as it has lanes for.
template <bool kBiased, int kFinishers, class Epilogue, int kCols>
__device__ void finish_tiles(const Problem& p, const Epilogue& epilogue, Shared<kCols> shared,
                             int warp, int lane) {
  constexpr int kParts = Epilogue::kParts,
                kInFlight = kFinishers == kFewFinishers ? Epilogue::kInFlight : 5,
                kRuns = kCols / 8 / kParts, kAtOnce = 32 / kRuns;
  constexpr int kApart = kFinishers * kAtOnce, kRound = kInFlight * kApart;
  const int run = lane % kRuns, start = warp * kAtOnce + lane / kRuns;
  uint32_t parity = 0;
  for_own_tiles<kCols / kParts>(p, [&](Tile tile) {
    // Lanes past the last column go along, since an epilogue may join a row's values.
    const bool is_inside = tile.left + 8 * run < p.width && lane < kAtOnce * kRuns;
    const int top = tile.top, col = is_inside ? tile.left + 8 * run : 0, rows = tile.rows;
    const auto prefetch_round = [&](int first) {
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (first + i * kApart < rows) epilogue.prefetch(top + first + i * kApart, col);
      }
    };
    Floats<8> sums = {}, bias[kParts];
    for (int part = 0; part < kParts && kBiased; ++part)
      bias[part] = p.bias.load(tile.group, part * p.width + col);
    prefetch_round(start);
    shared.result_filled().wait(parity);
    parity ^= 1;
    for (int first = start; first < rows; first += kRound) {
      decltype(epilogue.fetch(0, 0)) loaded[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        loaded[i] =
            epilogue.fetch(top + (first + i * kApart < rows ? first + i * kApart : first), col);
      prefetch_round(first + kRound);
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int row = first + i * kApart;
        Pack results[kParts];
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          results[part] = shared.load_result(row & (kRows - 1), part * kRuns + run);
          if (kBiased) results[part] = pack<Bf16>(unpack(results[part]) += bias[part]);
        }
        const Floats<8> terms =
            epilogue.finish({top + row, col, is_inside && row < rows}, loaded[i], results);
        if (Epilogue::kSums && row < rows) sums += terms;
      }
    }
    __syncwarp();
    if (lane == 0) shared.result_emptied().arrive();
    if constexpr (Epilogue::kSums) {
      if (epilogue.sums == nullptr || !is_inside) return;
      for (int i = 0; i < 8; i += 4) {
        atomicAdd(reinterpret_cast<float4*>(epilogue.sums + col + i),
                  {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
      }
    }
  });
}

// Rounds this warp's patches of a tile, from `first` on. Returns its first of the next tile, as the
// turns go on from one to the next. A kUsual tile is whole, and has no bias.
template <bool kUsual, int kFinishers, class Round, int kCols>
__device__ int round_patches(const Problem& p, const Round& round, fp8::Rounders& rounders,
                             Shared<kCols> shared, Tile tile, int first, uint32_t parity) {
  constexpr int kParts = Round::kParts, kWidth = kCols / kParts, kDown = kRows / fp8::kPatchRows;
  constexpr int kPatches = kDown * kWidth / fp8::kPatchCols;
  // With registers for a whole patch, the next tile's results can come in during the last one.
  constexpr bool kLoadsAll = kUsual && kFinishers == kFewFinishers;
  const auto square = [&](int patch) {
    fp8::Square at = fp8::Square::in_patch(tile.top + patch % kDown * fp8::kPatchRows,
                                           tile.left + patch / kDown * fp8::kPatchCols, p.rows);
    if (kUsual) at.rows = 8;
    return at;
  };
  for (int patch = first; patch < kPatches; patch += kFinishers) {
    if (tile.left + patch / kDown * fp8::kPatchCols < p.width) round.prefetch(square(patch));
  }
  int patch = first;
#pragma unroll 1
  for (; patch < kPatches; patch += kFinishers) {
    fp8::Square at = square(patch);
    const bool is_inside = kUsual || at.left < p.width;
    const int run = (at.left - tile.left) / 8;
    if (!is_inside) at.left = 0;
    const auto loaded = round.fetch(at);
    Pack bias[kParts] = {}, results[8][kParts] = {};
    const bool is_biased = !kUsual && p.bias;
    for (int part = 0; part < kParts && is_biased; ++part)
      bias[part] = p.bias.load_packed(0, part * p.width + at.left);
    if (patch == first) shared.result_filled().wait(parity);

    const auto load = [&](int row, int part) {
      const int own = kUsual ? (at.top - tile.top) / 8 * 8 + row : at.nearest(row) - tile.top;
      return shared.load_result(own, part * kWidth / 8 + run);
    };
    const auto release = [&] {
      __syncwarp();
      if (threadIdx.x % 32 == 0 && patch + kFinishers >= kPatches) shared.result_emptied().arrive();
    };
    if constexpr (kLoadsAll) {
#pragma unroll
      for (int i = 0; i < 8 * kParts; ++i)
        results[i / kParts][i % kParts] = load(i / kParts, i % kParts);
      release();
    }
    const auto result = [&](int row, int part) {
      const Pack sums = kLoadsAll ? results[row][part] : load(row, part);
      return is_biased ? pack<Bf16>(unpack(sums) += unpack(bias[part])) : sums;
    };
    if (is_inside) round.template round<kUsual>(at, result, loaded, rounders);
    if (!kLoadsAll) release();
  }
  return patch - kPatches;
}

// finish_tiles() for an epilogue that rounds.
template <int kFinishers, class Round, int kCols>
__device__ void round_tiles(const Problem& p, const Rounded<Round>& epilogue,
                            fp8::Rounders rounders, Shared<kCols> shared, int warp) {
  constexpr int kWidth = kCols / Round::kParts;
  int first = warp;
  uint32_t parity = 1;
  for_own_tiles<kWidth>(p, [&](Tile tile) {
    const Round& round = epilogue.round;
    parity ^= 1;
    first = tile.rows == kRows && tile.left + kWidth <= p.width && !p.bias && round.is_usual()
                ? round_patches<true, kFinishers>(p, round, rounders, shared, tile, first, parity)
                : round_patches<false, kFinishers>(p, round, rounders, shared, tile, first, parity);
  });
  epilogue.scales.end(rounders);
}

template <class F, int kFinishers, int kCols, class Epilogue>
__global__ void __launch_bounds__(threads_with(kFinishers), 1)
    matmul_kernel(const __grid_constant__ Problem p, const __grid_constant__ Epilogue epilogue) {
  constexpr bool kCrowded = kFinishers == kManyFinishers;
  const Shared<kCols> shared{start_of_room()};
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / 32, 0), lane = threadIdx.x % 32;
  if (threadIdx.x == 0) shared.init_barriers(kFinishers);
  if (threadIdx.x == 32) prefetch_map(p.a), prefetch_map(p.b);
  sync_cluster();
  take_turn();
  fp8::Rounders rounders;
  if constexpr (kRounds<Epilogue>) {
    if (!epilogue.scales.begin(rounders)) return;
  }
  if (warp < kMultipliers) {
    if constexpr (kCrowded) asm volatile("setmaxnreg.inc.sync.aligned.u32 160;");
    multiply_tiles<F, Epilogue::kParts, kCrowded>(p, shared, warp, lane);
  } else {
    if constexpr (kCrowded) asm volatile("setmaxnreg.dec.sync.aligned.u32 96;");
    if (warp == kMultipliers + kFinishers) {
      if (is_elected()) fetch_operands<F, Epilogue::kParts>(p, shared);
    } else if constexpr (kRounds<Epilogue>) {
      round_tiles<kFinishers>(p, epilogue, rounders, shared, warp - kMultipliers);
    } else if (F::kBackward || !p.bias) {
      finish_tiles<false, kFinishers>(p, epilogue, shared, warp - kMultipliers, lane);
    } else {
      finish_tiles<true, kFinishers>(p, epilogue, shared, warp - kMultipliers, lane);
    }
  }
  sync_cluster();  // The other block still signals this one's barriers.
}

// A block on each multiprocessor, in clusters of two.
template <class Kernel, class... Arguments>
void launch_in_pairs(Device& device, Kernel kernel, int threads, int bytes,
                     const Arguments&... arguments) {
  allow_shared(device, kernel, bytes);
  launch_dependent(device, kernel,
                   {dim3(device.multiprocessors() / 2 * 2), dim3(threads), bytes, 2}, arguments...);
}

// All of b is read for each band, so bands are as tall as lets their rows of `a` stay in the cache.
inline int band_of(const Tensor& a) {
  constexpr int64_t kCachedBytes = 13 * kMiB;
  return static_cast<int>(
      std::clamp<int64_t>(kCachedBytes / (kRows * a.cols * size_of(a.dtype)) / 16 * 16, 16, 32));
}

template <class F, int kCols = kFullTile, class Epilogue>
void launch_matmul(Device& device, const ops::FusedMatmul& op, const Epilogue& epilogue) {
  const ops::Matmul& main = op.matmul;
  const Problem problem{map_of(main.a, kRows),
                        map_of(main.b, F::kDepthDownB ? kDepth : kCols / 2),
                        map_of(op.lora_a, kRows),
                        map_of(op.lora_b, F::kBackward ? kDepth : kCols / 2),
                        main.bias,
                        main.groups.data<int32_t>(),
                        static_cast<int>(main.group_count()),
                        static_cast<int>(main.b.rows / main.group_count()),
                        static_cast<int>(op.lora_b.rows / main.group_count()),
                        static_cast<int>(main.out.rows),
                        static_cast<int>(main.out.cols / Epilogue::kParts),
                        static_cast<int>(ceil_div(main.a.cols * size_of(F::kA), 2 * kDepth)),
                        static_cast<int>(op.lora_a.cols),
                        band_of(main.a),
                        main.scale,
                        main.a_scale.data<float>(),
                        main.b_scale.data<float>()};
  const auto launch = [&](auto kernel, int finishers) {
    launch_in_pairs(device, kernel, threads_with(finishers), Shared<kCols>::kBytes, problem,
                    epilogue);
  };
  if constexpr (Epilogue::kLongerThan > 0) {
    if (problem.steps <= Epilogue::kLongerThan)
      return launch(matmul_kernel<F, kManyFinishers, kCols, Epilogue>, kManyFinishers);
  }
  launch(matmul_kernel<F, kFewFinishers, kCols, Epilogue>, kFewFinishers);
}

}  // namespace weft::cuda::hopper
