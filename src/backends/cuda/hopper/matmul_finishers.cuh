#pragma once

// The warps of matmul_kernel.cuh that take a finished tile from shared memory through an epilogue.
//
// While matmuls run, such a warp issues an instruction only every third cycle or so, and a shuffle
// or a spilled register costs it hundreds. So an epilogue's length in instructions decides its
// time.

#include "backends/cuda/hopper/epilogue.cuh"

namespace weft::cuda::hopper {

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
    // Lanes past the last column work on column 0, and store nothing.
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
      float row_sums[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int row = first + i * kApart;
        Pack results[kParts];
#pragma unroll
        for (int part = 0; part < kParts; ++part) {
          results[part] = shared.load_result(row & (kRows - 1), part * kRuns + run);
          if (kBiased) results[part] = pack<Bf16>(unpack(results[part]) += bias[part]);
        }
        const Spot at{top + row, col, is_inside && row < rows};
        const Floats<8> terms = epilogue.finish(at, loaded[i], results);
        if (Epilogue::kSums == Sums::kOfColumns && row < rows) sums += terms;
        row_sums[i] = is_inside ? terms.sum() : 0;
      }
      if constexpr (Epilogue::kSums == Sums::kOfRows) {
        static_assert(kAtOnce == 1);
#pragma unroll
        for (float& sum : row_sums) sum = across_warp(sum);
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          if (const int row = first + i * kApart; lane == 0 && row < rows)
            add_to(epilogue.sums[top + row], row_sums[i]);
        }
      }
    }
    __syncwarp();
    if (lane == 0) shared.result_emptied().arrive();
    if constexpr (Epilogue::kSums == Sums::kOfColumns) {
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
  const auto square = [&](int patch) {
    fp8::Square at = fp8::Square::in_patch(tile.top + patch % kDown * fp8::kPatchRows,
                                           tile.left + patch / kDown * fp8::kPatchCols, p.rows);
    if (kUsual) at.rows = 8;
    return at;
  };
  for (int patch = first; patch < kPatches; patch += kFinishers) {
    const int left = patch / kDown * fp8::kPatchCols;  // Two patches share a cache line.
    if (left % 128 == 0 && tile.left + left < p.width) round.prefetch(square(patch));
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
    if constexpr (kUsual) {  // The next tile's results can then come in during the last patch.
#pragma unroll
      for (int i = 0; i < 8 * kParts; ++i)
        results[i / kParts][i % kParts] = load(i / kParts, i % kParts);
      release();
    }
    const auto result = [&](int row, int part) {
      const Pack sums = kUsual ? results[row][part] : load(row, part);
      return is_biased ? pack<Bf16>(unpack(sums) += unpack(bias[part])) : sums;
    };
    if (is_inside) round.template round<kUsual>(at, result, loaded, rounders);
    if (!kUsual) release();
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

}  // namespace weft::cuda::hopper
