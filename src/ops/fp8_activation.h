#pragma once

// An MLP's activation between two matmuls in fp8. What it gives to the next matmul is in fp8, and
// so is what the forward saves for the backward.

#include "ops/activation.h"
#include "ops/quantize.h"

namespace weft::ops {

struct Fp8Activation {
  Activation plain;
  Rounding result;     // Of plain.out, to e4m3.
  Rounding saved;      // Optional: of plain.in, to e4m3, without a transpose.
  bool keeps = false;  // Otherwise plain.out is only room.

  Signature signature() {
    Signature whole = plain.signature();
    whole.name = "fp8_activation";
    if (!keeps) whole.named("out").access = kPrivate;
    result.add_to(whole, plain.out);
    const bool saves = present(saved.out.values);
    whole.arguments.insert(
        whole.arguments.end(),
        {optional(shaped("saved_last_scale", saved.last_scale, kUpdate, kF32, 1, 1), saves),
         optional(shaped("saved", saved.out.values, kWrite, kE4M3, plain.in.rows, plain.in.cols)),
         optional(shaped("saved_scale", saved.out.scale, kWrite, kF32, 1, 1), saves)});
    return whole;
  }
};

// `saved` stands for plain.in, which is only room, and may be that of plain.grad_in. plain.out must
// not overwrite plain.grad_out.
struct Fp8ActivationBackward {
  ActivationBackward plain;
  Rounding result;  // Of plain.grad_in, to e5m2.
  Quantized saved;
  bool keeps = false;  // Otherwise plain.grad_in is only room.

  Signature signature() {
    require(!plain.grad_in_sum && plain.out.memory != plain.grad_out.memory,
            "fp8_activation_backward: it has no sums, and doesn't overwrite `grad_out`");
    Signature whole = plain.signature();
    whole.name = "fp8_activation_backward";
    whole.named("in").access = kPrivate;
    if (!keeps) whole.named("grad_in").access = kPrivate;
    result.add_to(whole, plain.grad_in);
    whole.arguments.insert(whole.arguments.end(),
                           {shaped("saved", saved.values, kRead, kE4M3, plain.in.rows, plain.in.cols),
                            shaped("saved_scale", saved.scale, kRead, kF32, 1, 1)});
    return whole;
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher, class Run>
void launch(Launcher& /*launcher*/, const ops::Fp8Activation& op, const Run& run) {
  run(op.plain);
  run(ops::Quantize{op.plain.out, op.result});
  if (op.saved.out.values) run(ops::Quantize{op.plain.in, op.saved});
}

template <class Launcher>
void widen_e4m3(Launcher& launcher, const ops::Quantized& from, const Tensor& to) {
  const TypedView<E4M3> values = from.values;
  const TypedView<float> scale = from.scale;
  const View out = to;
  for_each_element(launcher, to.rows, to.cols, [=] WEFT_DEVICE(int64_t r, int64_t c) {
    out.put(r, c, values(r, c) * scale[0]);
  });
}

template <class Launcher, class Run>
void launch(Launcher& launcher, const ops::Fp8ActivationBackward& op, const Run& run) {
  widen_e4m3(launcher, op.saved, op.plain.in);
  run(op.plain);
  run(ops::Quantize{op.plain.grad_in, op.result});
}

}  // namespace weft::kernels
