#pragma once

// What becomes of a matmul's results, eight at a time. An epilogue first fetches what it needs for
// kInFlight rows, and then finishes them. One with two kParts gets two packs of results,
// `width` columns apart. Rows past the end are computed too, and not stored, which leaves no branch
// between one row's arithmetic and the next's. finish() returns the terms of its kSums.
// It takes longer than kLongerThan steps of the matmul's depth, unless more warps share it.

#include "backends/cuda/fp8.cuh"
#include "backends/cuda/hopper/matmul_tiles.cuh"

namespace weft::cuda::hopper {

struct Nothing {};

struct Spot {
  int row;
  int col;
  bool exists;

  __device__ void store(const Rows& to, Pack values, int offset = 0) const {
    if (exists) to.store_packed(row, col + offset, values);
  }
};

enum class Sums : uint8_t { kNone, kOfColumns, kOfRows };

struct LoadsNothing {
  static constexpr int kInFlight = 11;
  static constexpr Sums kSums = Sums::kNone;

  __device__ void prefetch(int, int) const {}
  __device__ Nothing fetch(int, int) const { return {}; }
};

struct Store : LoadsNothing {
  static constexpr int kParts = 1;
  static constexpr int kLongerThan = 0;
  Rows out;

  __device__ Floats<8> finish(Spot at, Nothing, const Pack* results) const {
    at.store(out, results[0]);
    return {};
  }
};

struct Accumulate {
  static constexpr int kParts = 1, kInFlight = 11, kLongerThan = 0;
  static constexpr Sums kSums = Sums::kNone;
  Rows out;

  __device__ void prefetch(int r, int c) const { out.prefetch(r, c); }
  __device__ Pack fetch(int r, int c) const { return out.load_packed(r, c); }
  __device__ Floats<8> finish(Spot at, const Pack& before, const Pack* results) const {
    at.store(out, pack<Bf16>(unpack(before) += unpack(results[0])));
    return {};
  }
};

template <Nonlinearity kKind, bool kGated>
struct Activate : LoadsNothing {
  static constexpr int kParts = kGated ? 2 : 1;
  static constexpr int kLongerThan = !kGated && kKind != Nonlinearity::kRelu2 ? 32 : 0;
  Rows pre_activation, out;
  int width;

  __device__ Floats<8> finish(Spot at, Nothing, const Pack* results) const {
    at.store(pre_activation, results[0]);
    if (kGated && !ops::result_replaces_up(kKind, kGated))
      at.store(pre_activation, results[kParts - 1], width);
    at.store(out, pack<Bf16>(Activator<kKind>().forward(kGated, unpack(results[0]),
                                                        unpack(results[kParts - 1]))));
    return {};
  }
};

// It sums either the rows' dot products, or else the columns of an ungated gradient.
template <Nonlinearity kKind, bool kGated, bool kDots>
struct Differentiate {
  static constexpr int kParts = 1;
  static constexpr int kInFlight = kGated ? 6 : kDots ? 8 : 11;
  static constexpr Sums kSums = kDots ? Sums::kOfRows : kGated ? Sums::kNone : Sums::kOfColumns;
  // The clamped SwiGLU's arithmetic needs more registers than each of many finishers has.
  static constexpr int kLongerThan = kKind != Nonlinearity::kClampedSwiglu ? 32 : 0;
  struct Loaded {
    Pack x, up;
  };
  Rows in, grad_in, out;
  int width;
  float* sums;

  __device__ void prefetch(int r, int c) const {
    in.prefetch(r, c);
    if (kGated) in.prefetch(r, width + c);
  }
  __device__ Loaded fetch(int r, int c) const {
    return {in.load_packed(r, c), kGated ? in.load_packed(r, width + c) : Pack{}};
  }
  __device__ Floats<8> finish(Spot at, const Loaded& loaded, const Pack* results) const {
    const Floats<8> grad = unpack(results[0]);
    const auto all =
        Activator<kKind>().backward_from_saved(kGated, unpack(loaded.x), unpack(loaded.up), grad);
    at.store(grad_in, pack<Bf16>(all.grad_x));
    if (kGated) at.store(grad_in, pack<Bf16>(all.grad_up), width);
    if (!ops::result_replaces_up(kKind, kGated)) at.store(out, pack<Bf16>(all.result));
    return kDots ? grad * all.result : all.grad_x;
  }
};

// This one takes its results in squares instead. See fp8.cuh.
template <class Round>
struct Rounded {
  static constexpr int kParts = Round::kParts;
  static constexpr int kLongerThan = kParts == 1 ? 32 : 0;
  Round round;
  fp8::Scales scales;
};

template <class Epilogue>
constexpr bool kRounds = false;
template <class Round>
constexpr bool kRounds<Rounded<Round>> = true;

}  // namespace weft::cuda::hopper
