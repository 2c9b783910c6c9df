#pragma once

// Rounding to fp8, with one scale for a whole tensor.

#include "kernels/launch.h"
#include "ops/activation.h"

namespace weft::ops {

// A matrix in fp8: values * scale. An fp8 matmul sums along rows, so the transpose is kept too.
struct Quantized {
  static constexpr int64_t kDepthStep = 16;

  Tensor values;
  // Optional: [cols, rows], with zeros after the rows up to a multiple of kDepthStep.
  Tensor transposed;
  Tensor scale;  // fp32 [1, 1]
};

// out = in, after `prologue` has computed that. The scale is fp8_scale() of in's largest magnitude,
// so nothing is clipped, and the result depends on `in` alone.
struct Quantize {
  Pointwise prologue;
  Tensor in;
  bool keeps_in = true;  // Otherwise `prologue` may leave it undefined.
  // fp32 [1, 1], 0 at first. A back end may keep the last scale here, round with it in the same
  // pass that finds the largest magnitude, and round again only if the scale has changed.
  Tensor last_scale;
  Quantized out;

  bool is_plain() const { return std::holds_alternative<std::monostate>(prologue); }
  Signature signature() {
    const DType type = out.values.dtype == kE5M2 ? kE5M2 : kE4M3;
    Signature whole{is_plain()                                     ? "quantize"
                    : std::holds_alternative<Activation>(prologue) ? "quantize_activation"
                                                                   : "quantize_gradient",
                    {shaped("unrounded", in, keeps_in ? kRead : kPrivate, kBF16, in.rows,
                            round_up(in.cols, Quantized::kDepthStep)),
                     shaped("last_scale", last_scale, kPrivate, kF32, 1, 1),
                     shaped("values", out.values, kWrite, type, in.rows, in.cols),
                     optional(shaped("transposed", out.transposed, kWrite, type, in.cols,
                                     round_up(in.rows, Quantized::kDepthStep))),
                     shaped("scale", out.scale, kWrite, kF32, 1, 1)},
                    elements(in)};
    add_arguments(whole, prologue);
    for (Argument& argument : whole.arguments) {
      if (!keeps_in && *argument.tensor && argument.tensor->memory == in.memory)
        argument.access = kPrivate;
    }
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

}  // namespace weft::ops

namespace weft::kernels {

template <class Fp8, class Launcher>
void round_to_fp8(Launcher& launcher, const ops::Quantize& op) {
  const View in = op.in;
  const TypedView<Fp8> values = op.out.values, transposed = op.out.transposed;
  const int rows = op.in.rows, cols = op.in.cols;
  const DType type = op.out.values.dtype;
  float* scale = op.out.scale.data<float>();
  float* peaks = scratch<float>(launcher, rows);
  for_each_row(launcher, rows, cols, [=] WEFT_DEVICE(auto team, int64_t r) {
    const float peak = team.largest(cols, [&](int c) { return fabsf(in(r, c)); });
    if (team.leads()) peaks[r] = peak;
  });
  for_each_row(launcher, 1, rows, [=] WEFT_DEVICE(auto team, int64_t) {
    const float peak = team.largest(rows, [&](int r) { return peaks[r]; });
    if (team.leads()) *scale = ops::fp8_scale(peak, type);
  });
  const int64_t padded_rows = std::max<int64_t>(rows, op.out.transposed.cols);
  for_each_element(launcher, padded_rows, cols, [=] WEFT_DEVICE(int64_t r, int64_t c) {
    const Fp8 value(r < rows ? in(r, c) / *scale : 0);
    if (r < rows) values(r, c) = value;
    if (transposed) transposed(c, r) = value;
  });
}

template <class Launcher, class Run>
void launch(Launcher& launcher, const ops::Quantize& op, const Run& run) {
  if (!op.is_plain()) {
    run_pointwise(op.prologue, run);
    return run(ops::Quantize{.in = op.in, .last_scale = op.last_scale, .out = op.out});
  }
  if (op.out.values.dtype == DType::kE4M3) return round_to_fp8<E4M3>(launcher, op);
  round_to_fp8<E5M2>(launcher, op);
}

}  // namespace weft::kernels
