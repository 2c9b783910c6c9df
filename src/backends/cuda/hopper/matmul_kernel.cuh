#pragma once

// A bf16 or fp8 matmul with LoRA's matmul as further steps along k, and an epilogue.
//
// A block stays on its multiprocessor and takes one 128 × 256 tile after another. One warp starts
// the copies into a ring of stages, eight multiply, and three or seven finish the tile before,
// which the multipliers left in shared memory. So the epilogue's traffic runs beside the
// arithmetic. The two blocks of a cluster take tiles that follow each other down a column, and each
// fetches half of b for both. Where a column ends between them, each fetches its own. A result that
// is narrow, or would leave many blocks idle, gets narrower tiles. Experts' groups are
// tiled one after another, each from its own first row.

#include "backends/cuda/hopper/matmul_finishers.cuh"
#include "core/units.h"

namespace weft::cuda::hopper {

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
        if (tile.shares_b) return copy_box_to_both(b, row, col, to, filled);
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

template <class F, int kFinishers, int kCols, class Epilogue>
__global__ void __launch_bounds__(threads_with(kFinishers), 1)
    matmul_kernel(const __grid_constant__ Problem p, const __grid_constant__ Epilogue epilogue) {
  constexpr bool kCrowded = kFinishers == kManyFinishers;
  const Shared<kCols> shared{kept_by_warp(start_of_room())};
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
