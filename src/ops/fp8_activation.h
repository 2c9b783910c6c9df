#pragma once

// An MLP's activation between two matmuls in fp8. What it gives to the next matmul is in fp8, and
// so is what it saves: its slopes, which leave the backward only a product.

#include "ops/activation.h"
#include "ops/quantize.h"

namespace weft::ops {

// It leaves plain.in undefined, and plain.out must lie elsewhere.
struct Fp8Activation {
  Activation plain;
  Rounding result;     // Of plain.out, to e4m3.
  Rounding slopes;     // Optional: of plain.out by each value of plain.in, to e4m3. Not transposed.
  bool keeps = false;  // Otherwise plain.out is only room.

  Signature signature() {
    Signature whole = plain.signature();
    whole.name = "fp8_activation";
    if (!keeps) whole.named("out").access = kPrivate;
    result.add_to(whole, plain.out);
    const bool saves = present(slopes.out.values);
    whole.arguments.insert(
        whole.arguments.end(),
        {optional(shaped("slopes_last_scale", slopes.last_scale, kUpdate, kF32, 1, 1), saves),
         optional(shaped("slopes", slopes.out.values, kWrite, kE4M3, plain.in.rows, plain.in.cols)),
         optional(shaped("slopes_scale", slopes.out.scale, kWrite, kF32, 1, 1), saves)});
    return whole;
  }
};

// out = slopes * grad_out, or slopes * [grad_out | grad_out] if the activation is gated.
struct Fp8ActivationBackward {
  Tensor grad_out;
  Quantized slopes;
  Tensor out;
  Rounding result;     // Of `out`, to e5m2.
  bool keeps = false;  // Otherwise `out` is only room.

  bool gated() const { return out.cols != grad_out.cols; }
  Signature signature() {
    Signature whole{
        "fp8_activation_backward",
        {shaped("grad_out", grad_out, kRead, kBF16, grad_out.rows, grad_out.cols),
         shaped("slopes", slopes.values, kRead, kE4M3, grad_out.rows,
                grad_out.cols * (gated() ? 2 : 1)),
         shaped("slopes_scale", slopes.scale, kRead, kF32, 1, 1),
         shaped("out", out, keeps ? kWrite : kPrivate, kBF16, grad_out.rows, slopes.values.cols)},
        elements(grad_out)};
    result.add_to(whole, out);
    return whole;
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher>
void replace_by_slopes(Launcher& launcher, const ops::Activation& op) {
  const ops::Nonlinearity kind = op.kind;
  const int64_t width = op.out.cols;
  const bool gated = op.gated();
  for_each_pack(
      launcher, op.out.rows, width, {op.in}, [=] WEFT_DEVICE(int64_t r, int64_t c, auto in) {
        const auto x = in.load(r, c);
        const auto f = differentiate(kind, x, gated ? in.load(r, width + c) : x, gated, false);
        in.store(r, c, f.by_gate);
        if (gated) in.store(r, width + c, f.by_up);
      });
}

template <class Launcher, class Run>
void launch(Launcher& launcher, const ops::Fp8Activation& op, const Run& run) {
  run(op.plain);
  run(ops::Quantize{op.plain.out, op.result});
  if (!op.slopes.out.values) return;
  replace_by_slopes(launcher, op.plain);
  run(ops::Quantize{op.plain.in, op.slopes});
}

template <class Launcher>
void multiply_by_slopes(Launcher& launcher, const ops::Fp8ActivationBackward& op) {
  const TypedView<E4M3> slopes = op.slopes.values;
  const TypedView<float> scale = op.slopes.scale;
  const View grad_out = op.grad_out, out = op.out;
  const int64_t width = op.grad_out.cols;
  for_each_element(launcher, op.out.rows, op.out.cols, [=] WEFT_DEVICE(int64_t r, int64_t c) {
    out.put(r, c, slopes(r, c) * scale[0] * grad_out(r, c % width));
  });
}

template <class Launcher, class Run>
void launch(Launcher& launcher, const ops::Fp8ActivationBackward& op, const Run& run) {
  multiply_by_slopes(launcher, op);
  run(ops::Quantize{op.out, op.result});
}

}  // namespace weft::kernels
