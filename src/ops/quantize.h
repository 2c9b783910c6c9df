#pragma once

// Rounding to fp8, with one scale for a whole tensor.

#include "kernels/launch.h"
#include "ops/signature.h"

namespace weft::ops {

// A matrix in fp8: values * scale. An fp8 matmul sums along rows, so the transpose is kept too.
struct Quantized {
  static constexpr int64_t kDepthStep = 16;

  Tensor values;
  // Optional: [cols, rows], with zeros after the rows up to a multiple of kDepthStep.
  Tensor transposed;
  Tensor scale;  // fp32 [1, 1]

  DType type() const { return (values ? values : transposed).dtype == kE5M2 ? kE5M2 : kE4M3; }
};

// Where a matrix goes in fp8. The scale is next_fp8_scale() of its largest magnitude, so nothing is
// clipped.
struct Rounding {
  Quantized out;
  // fp32 [1, 1], 0 at first. A back end may round with it in the same pass that finds the largest
  // magnitude, and round again only if the scale has changed.
  Tensor last_scale;
  bool may_keep_scale = false;  // Otherwise the result depends on the matrix alone.

  void add_to(Signature& whole, const Tensor& matrix, bool needs_values = true) {
    const DType type = out.type();
    whole.arguments.insert(whole.arguments.end(),
                           {shaped("last_scale", last_scale, kUpdate, kF32, 1, 1),
                            optional(shaped("values", out.values, kWrite, type, matrix.rows,
                                            round_up(matrix.cols, Quantized::kDepthStep)),
                                     needs_values),
                            optional(shaped("transposed", out.transposed, kWrite, type, matrix.cols,
                                            round_up(matrix.rows, Quantized::kDepthStep))),
                            shaped("scale", out.scale, kWrite, kF32, 1, 1)});
  }
};

struct Quantize {
  Tensor in;
  Rounding to;         // It may have only the transpose.
  Tensor multipliers;  // Optional, fp32 [rows, 1]: of each row, before it is rounded.

  Signature signature() {
    Signature whole{"quantize",
                    {strided(shaped("unrounded", in, kRead, kBF16, in.rows,
                                    round_up(in.cols, Quantized::kDepthStep))),
                     optional(shaped("multipliers", multipliers, kRead, kF32, in.rows, 1))},
                    elements(in)};
    to.add_to(whole, in, !to.out.transposed);
    return whole;
  }
};

// The least power of 4 (for e4m3) or of 256 (for e5m2, which has range to spare) at which `peak`
// fits the type. With such large steps, a tensor's scale seldom changes from one batch to the next.
WEFT_SCALAR float fp8_scale(float peak, DType type) {
  if (peak == 0) return 1;
  if (!(peak < INFINITY)) return peak;  // The matmul's results then aren't finite either.
  // The types' largest values are 1.75 * 2^8 and 1.75 * 2^15.
  const int top = type == DType::kE4M3 ? 8 : 15, step = type == DType::kE4M3 ? 2 : 8;
  // The least e such that peak <= 1.75 * 2^e: a larger fraction carries into the exponent's bits.
  const int exponent = static_cast<int>((bits_as<uint32_t>(peak) + 0x1fffffU) >> 23) - 127;
  constexpr int kLowest = -120;  // A multiple of both steps, and still a normal number.
  const int above = exponent - top > kLowest ? exponent - top - kLowest : 0;
  const int rounded = kLowest + (above + step - 1) / step * step;
  return bits_as<float>(static_cast<uint32_t>(rounded + 127) << 23);
}

// A scale that may be kept falls only once the peak is a factor of two clear of the step. A peak
// that hovers there would otherwise change it in every other pass.
WEFT_SCALAR float next_fp8_scale(float peak, DType type, float last, bool may_keep) {
  return may_keep && fp8_scale(2 * peak, type) == last ? last : fp8_scale(peak, type);
}

}  // namespace weft::ops

namespace weft::kernels {

template <class Fp8, class Launcher>
void round_to_fp8(Launcher& launcher, const ops::Quantize& op) {
  const View in = op.in;
  const TypedView<float> multipliers = op.multipliers;
  const TypedView<Fp8> values = op.to.out.values, transposed = op.to.out.transposed;
  const int rows = op.in.rows, cols = op.in.cols;
  const DType type = op.to.out.type();
  float* scale = op.to.out.scale.data<float>();
  float* last = op.to.last_scale.data<float>();
  const bool may_keep = op.to.may_keep_scale;
  float* peaks = scratch<float>(launcher, rows);
  for_each_row(launcher, rows, cols, [=] WEFT_DEVICE(auto team, int64_t r) {
    const float peak = team.largest(cols, [&](int c) { return fabsf(in(r, c)); });
    if (team.leads()) peaks[r] = peak * (multipliers ? fabsf(multipliers[r]) : 1);
  });
  for_each_row(launcher, 1, rows, [=] WEFT_DEVICE(auto team, int64_t) {
    const float peak = team.largest(rows, [&](int r) { return peaks[r]; });
    if (team.leads()) *scale = *last = ops::next_fp8_scale(peak, type, *last, may_keep);
  });
  const int64_t padded_rows = std::max<int64_t>(rows, op.to.out.transposed.cols);
  for_each_element(launcher, padded_rows, cols, [=] WEFT_DEVICE(int64_t r, int64_t c) {
    const Fp8 value(r < rows ? in(r, c) * (multipliers ? multipliers[r] : 1) / *scale : 0);
    if (values && r < rows) values(r, c) = value;
    if (transposed) transposed(c, r) = value;
  });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::Quantize& op) {
  if (op.to.out.type() == DType::kE4M3) return round_to_fp8<E4M3>(launcher, op);
  round_to_fp8<E5M2>(launcher, op);
}

}  // namespace weft::kernels
