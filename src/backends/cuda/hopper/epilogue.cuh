#pragma once

// What becomes of a matmul's results, eight at a time. An epilogue first fetches what it needs for
// kInFlight rows, and then finishes them. One with two kParts gets two packs of results,
// `width` columns apart. Rows past the end are computed too, and not stored, which leaves no branch
// between one row's arithmetic and the next's. finish() returns what goes into the columns' sums.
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

struct LoadsNothing {
  static constexpr int kInFlight = 11;
  static constexpr bool kSums = false;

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
  static constexpr bool kSums = false;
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
#pragma unroll
    for (int p = 0; p < kParts; ++p) at.store(pre_activation, results[p], p * width);
    at.store(out, pack<Bf16>(Activator<kKind>().forward(kGated, unpack(results[0]),
                                                        unpack(results[kParts - 1]))));
    return {};
  }
};

template <Nonlinearity kKind, bool kGated>
struct Differentiate {
  static constexpr int kParts = 1;
  static constexpr int kInFlight = kGated ? 9 : 11;
  static constexpr bool kSums = !kGated;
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
    const auto all = Activator<kKind>().backward(kGated, unpack(loaded.x), unpack(loaded.up),
                                                 unpack(results[0]));
    at.store(grad_in, pack<Bf16>(all.grad_x));
    if (kGated) at.store(grad_in, pack<Bf16>(all.grad_up), width);
    at.store(out, pack<Bf16>(all.result));
    return all.grad_x;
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
