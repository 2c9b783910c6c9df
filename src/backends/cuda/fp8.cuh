#pragma once

// Rounding to fp8, both ways round, for its own kernel and for the epilogue of a matmul.
//
// Such a kernel is launched twice. The attempt rounds with the last call's scales, and finds the
// largest magnitudes. The correction checks those scales, and usually ends at once; otherwise it
// does everything again.
//
// A lane takes a square of 8 × 8 values, which it transposes in its registers. A warp's squares
// make a patch, whose rows and columns are both written in whole sectors.

#include <cuda_fp8.h>

#include "backends/cuda/activation.cuh"

namespace weft::cuda::fp8 {

using Pack = Packed<Bf16, 8>;
using Rows = Matrix<Bf16, 8, int>;
using Bytes = Matrix<uint8_t, 1, int>;

constexpr int kPatchRows = 32, kPatchCols = 64;

struct Square {
  int top, left;
  int rows;  // Of the matrix, from `top` on. There may be none.

  // This lane's, in the patch with that corner.
  static __device__ Square in_patch(int top, int left, int all_rows) {
    const int lane = threadIdx.x % 32, own = top + lane / 8 * 8;
    return {own, left + lane % 8 * 8, all_rows - own};
  }
  // Rows past the end repeat the last one, and aren't stored.
  __device__ int nearest(int row) const { return top + min(row, rows - 1); }
};

// One thread's part in rounding one matrix.
struct Rounder {
  float factor = 1;  // A power of two.
  float peak = 0;    // With the factor.

  template <DType kType>
  __device__ uint2 round(const Floats<8>& x) {
    return round_scaled<kType>(x * factor);
  }
  // For a caller that can put the factor where it costs less.
  template <DType kType>
  __device__ uint2 round_scaled(const Floats<8>& x) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 8; i += 2) {
      peak = fmaxf(peak, fmaxf(fabsf(x[i]), fabsf(x[i + 1])));
      pairs[i / 2] = __nv_cvt_float2_to_fp8x2({x[i], x[i + 1]}, __NV_SATFINITE,
                                              kType == DType::kE4M3 ? __NV_E4M3 : __NV_E5M2);
    }
    return {__byte_perm(pairs[0], pairs[1], 0x5410), __byte_perm(pairs[2], pairs[3], 0x5410)};
  }
};

struct Rounders {
  Rounder each[2];        // Of the result, and of the slopes.
  float input_scale = 1;  // Of what the kernel reads in fp8.
};

// The scales of a kernel's one or two roundings.
class Scales {
 public:
  Scales(const Device& device, const ops::Rounding& result, const ops::Rounding& slopes = {},
         const Tensor& of_input = {})
      : each_{of(result), of(slopes)},
        of_input_(of_input.data<float>()),
        counters_(device.counters()) {}

  // Calls launch(scales) for the attempt and then for the correction.
  template <class Launch>
  void launch_twice(const Launch& launch) {
    for (const bool corrects : {false, true}) {
      corrects_ = corrects;
      launch(*this);
    }
  }
  __host__ __device__ bool corrects() const { return corrects_; }

  // By the whole block. False if there is nothing to correct. The last block to read the peaks
  // stores the scales, and clears the counters.
  __device__ bool begin(Rounders& rounders) const {
    float chosen[2] = {};
    bool changed = false;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Scale& own = each_[i];
      if (own.last == nullptr) continue;
      const float last = chosen[i] = *own.last;
      if (corrects_)
        chosen[i] =
            ops::next_fp8_scale(__uint_as_float(counters_[i]), own.type, last, own.may_keep);
      changed |= chosen[i] != last;
      // There is no scale at first, and none after an overflow.
      if (chosen[i] > 0 && chosen[i] < INFINITY) rounders.each[i].factor = 1 / chosen[i];
    }
    if (of_input_ != nullptr) rounders.input_scale = *of_input_;
    if (!corrects_) return true;
    changed = __syncthreads_or(changed);
    if (threadIdx.x > 0 || atomicInc(&counters_[2], gridDim.x - 1) < gridDim.x - 1) return changed;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (each_[i].last != nullptr) *each_[i].last = *each_[i].scale = chosen[i];
      counters_[i] = 0;
    }
    return changed;
  }

  // By each warp that has rounded. The bits of magnitudes are in the same order as they are.
  __device__ void end(const Rounders& rounders) const {
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const auto [factor, scaled_peak] = rounders.each[i];
      const unsigned peak = __reduce_max_sync(kAllLanes, __float_as_uint(scaled_peak / factor));
      if (!corrects_ && threadIdx.x % 32 == 0 && peak > 0) atomicMax(&counters_[i], peak);
    }
  }

 private:
  struct Scale {
    float *scale, *last;
    DType type;
    bool may_keep;
  };
  static Scale of(const ops::Rounding& to) {
    return {to.out.scale.data<float>(), to.last_scale.data<float>(), to.out.type(),
            to.may_keep_scale};
  }

  Scale each_[2];
  const float* of_input_;
  unsigned* counters_;  // The two peaks, and the correction's blocks so far.
  bool corrects_ = false;
};

__device__ inline uint2& eight(const Bytes& matrix, int row, int col) {
  return reinterpret_cast<uint2&>(matrix(row, col));
}

__device__ inline Floats<8> widen_e4m3(uint2 bytes) {
  Floats<8> values;
#pragma unroll
  for (int i = 0; i < 8; i += 2) {
    const __nv_fp8x2_storage_t pair = (i < 4 ? bytes.x : bytes.y) >> (i % 4 * 8);
    const float2 wide = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
    values[i] = wide.x, values[i + 1] = wide.y;
  }
  return values;
}

// Transposes 4 × 4 bytes.
__device__ inline void turn(uint32_t (&w)[4]) {
  const uint32_t a = __byte_perm(w[0], w[1], 0x5140), b = __byte_perm(w[2], w[3], 0x5140);
  const uint32_t c = __byte_perm(w[0], w[1], 0x7362), d = __byte_perm(w[2], w[3], 0x7362);
  w[0] = __byte_perm(a, b, 0x5410), w[1] = __byte_perm(a, b, 0x7632);
  w[2] = __byte_perm(c, d, 0x5410), w[3] = __byte_perm(c, d, 0x7632);
}

// These write a square `offset` columns to the right. The first returns what it was given.

__device__ inline uint2 store_row(const Bytes& to, Square at, int row, int offset, uint2 bytes) {
  if (row < at.rows) eight(to, at.top + row, at.left + offset) = bytes;
  return bytes;
}

__device__ inline void store_transposed(const Bytes& transposed, Square at, int offset,
                                        const uint2 (&rows)[8]) {
  if (!transposed || at.top >= transposed.stride) return;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    uint32_t words[2][4];
#pragma unroll
    for (int r = 0; r < 8; ++r)
      words[r / 4][r % 4] = r >= at.rows ? 0 : half == 0 ? rows[r].x : rows[r].y;
    turn(words[0]);
    turn(words[1]);
#pragma unroll
    for (int c = 0; c < 4; ++c)
      eight(transposed, at.left + offset + 4 * half + c, at.top) = {words[0][c], words[1][c]};
  }
}

// Each of these rounds one square, of which in(row, part) gives the input. One with two kParts has
// them `width` columns apart. fetch() loads whatever else it needs. A caller that has checked
// is_usual() may pass kUsual, which compiles the square without conditions.

template <DType kType>
struct RoundValues {
  static constexpr int kParts = 1;
  Bytes values, transposed;
  const float* multipliers;

  explicit RoundValues(const ops::Quantize& op)
      : values(op.to.out.values),
        transposed(op.to.out.transposed),
        multipliers(op.multipliers.data<float>()) {}

  __device__ Floats<8> fetch(Square at) const {
    Floats<8> loaded;
#pragma unroll
    for (int r = 0; r < 8; ++r) loaded[r] = multipliers != nullptr ? multipliers[at.nearest(r)] : 1;
    return loaded;
  }
  template <bool kUsual, class In>
  __device__ void round(Square at, const In& in, const Floats<8>& loaded,
                        Rounders& rounders) const {
    uint2 rounded[8];
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      rounded[r] = rounders.each[0].round<kType>(unpack(in(r, 0)) * loaded[r]);
      if (values) store_row(values, at, r, 0, rounded[r]);
    }
    store_transposed(transposed, at, 0, rounded);
  }
};

template <Nonlinearity kKind, bool kGated>
struct RoundActivation {
  static constexpr int kParts = kGated ? 2 : 1;
  struct Loaded {};
  Bytes values, transposed, slopes;
  Rows kept;
  int width;

  explicit RoundActivation(const ops::Fp8Activation& op)
      : values(op.result.out.values),
        transposed(op.result.out.transposed),
        slopes(op.slopes.out.values),
        kept(op.keeps ? op.plain.out : Tensor()),
        width(static_cast<int>(op.plain.out.cols)) {}

  __device__ bool is_usual() const { return slopes && !kept; }
  __device__ void prefetch(Square) const {}
  __device__ Loaded fetch(Square) const { return {}; }
  template <bool kUsual, class In>
  __device__ void round(Square at, const In& in, Loaded, Rounders& rounders) const {
    uint2 rounded[8];
    Floats<8> ones = {};
    ones += 1;
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      const auto all =
          Activator<kKind>().backward(kGated, unpack(in(r, 0)), unpack(in(r, kParts - 1)), ones);
      rounded[r] = store_row(values, at, r, 0, rounders.each[0].round<DType::kE4M3>(all.result));
      if (!kUsual && kept && r < at.rows) kept.store(at.top + r, at.left, all.result);
#pragma unroll
      for (int p = 0; p < kParts; ++p) {
        const uint2 own = rounders.each[1].round<DType::kE4M3>(p == 0 ? all.grad_x : all.grad_up);
        if (kUsual || slopes) store_row(slopes, at, r, p * width, own);
      }
    }
    store_transposed(transposed, at, 0, rounded);
  }
};

template <int kSides>
struct RoundGradient {
  static constexpr int kParts = 1;
  struct Loaded {
    uint2 slopes[kSides][8];
  };
  Bytes values, transposed, slopes;
  Rows kept;
  int width;

  explicit RoundGradient(const ops::Fp8ActivationBackward& op)
      : values(op.result.out.values),
        transposed(op.result.out.transposed),
        slopes(op.slopes.values),
        kept(op.keeps ? op.out : Tensor()),
        width(static_cast<int>(op.grad_out.cols)) {}

  __device__ bool is_usual() const { return !kept; }
  // Into the L2 cache. The eight lanes that share these rows take one each.
  __device__ void prefetch(Square at) const {
    const int row = at.nearest(threadIdx.x % 8), left = at.left / kPatchCols * kPatchCols;
#pragma unroll
    for (int side = 0; side < kSides; ++side) slopes.prefetch(row, side * width + left);
  }
  __device__ Loaded fetch(Square at) const {
    Loaded loaded;
#pragma unroll
    for (int i = 0; i < 8 * kSides; ++i) {
      const int side = i % kSides, r = i / kSides;
      loaded.slopes[side][r] = eight(slopes, at.nearest(r), side * width + at.left);
    }
    return loaded;
  }
  template <bool kUsual, class In>
  __device__ void round(Square at, const In& in, const Loaded& loaded, Rounders& rounders) const {
    uint2 rounded[kSides][8];
    const float factor = rounders.each[0].factor, inverse = 1 / factor;
#pragma unroll
    for (int r = 0; r < 8; ++r) {
      const Floats<8> grad_out = unpack(in(r, 0)) * (rounders.input_scale * factor);
#pragma unroll
      for (int side = 0; side < kSides; ++side) {
        const Floats<8> grad = widen_e4m3(loaded.slopes[side][r]) * grad_out;
        if (!kUsual && kept && r < at.rows)
          kept.store(at.top + r, side * width + at.left, grad * inverse);
        rounded[side][r] = store_row(values, at, r, side * width,
                                     rounders.each[0].round_scaled<DType::kE5M2>(grad));
      }
    }
#pragma unroll
    for (int side = 0; side < kSides; ++side)
      store_transposed(transposed, at, side * width, rounded[side]);
  }
};

// Each calls visit(what rounds a square, its scales) and returns true, if there are kernels for the
// operation.

template <class Visitor>
bool with_rounding(const Device& device, const ops::Fp8Activation& op, const Visitor& visit) {
  return can_pack({op.plain.in, op.plain.out}, 8) &&
         with_usual_activation(op.plain, [&]<Nonlinearity kKind, bool kGated>() {
           visit(RoundActivation<kKind, kGated>(op), Scales(device, op.result, op.slopes));
         });
}

template <class Visitor>
bool with_rounding(const Device& device, const ops::Fp8ActivationBackward& op,
                   const Visitor& visit) {
  if (!can_pack({op.grad_out, op.out}, 8)) return false;
  const Scales scales(device, op.result, {}, op.slopes.scale);
  op.gated() ? visit(RoundGradient<2>(op), scales) : visit(RoundGradient<1>(op), scales);
  return true;
}

}  // namespace weft::cuda::fp8
