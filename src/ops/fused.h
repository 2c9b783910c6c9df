#pragma once

// Operations that do several things in one pass over memory. Each is defined by its parts, which a
// back end without a kernel for the whole runs one after another.

#include <variant>

#include "ops/layers.h"
#include "ops/matmul.h"

namespace weft::ops {

using Pointwise = std::variant<std::monostate, Activation, ActivationBackward>;

// matmul.out (+)= matmul + lora_a · lora_b; then `epilogue`, which reads
// matmul.out. An ActivationBackward uses it up, unless that is also its `out`.
struct FusedMatmul {
  Matmul matmul;
  Tensor lora_a, lora_b;  // Optional, together, in out's type: an adapter's two factors.
  Pointwise epilogue;
  MatmulForm lora_form = MatmulForm::kABt;

  Signature signature();
  template <class Run>
  void run_parts(const Run& run) const {
    Matmul main = matmul;
    if (lora_a) {  // First, so that only the product with time to spare reads `out`.
      run(Matmul{.form = lora_form,
                 .a = lora_a,
                 .b = lora_b,
                 .out = main.out,
                 .accumulate = main.accumulate});
      main.accumulate = true;
    }
    run(main);
    if (const auto* forward = std::get_if<Activation>(&epilogue)) run(*forward);
    if (const auto* backward = std::get_if<ActivationBackward>(&epilogue)) run(*backward);
  }
};

// A matrix in fp8: values * scale. Products want their depth along rows, so it has both ways round.
struct Quantized {
  static constexpr int64_t kDepthStep = 16;

  Tensor values;
  Tensor
      transposed;  // Optional: [cols, rows], with zeros after them up to a multiple of kDepthStep.
  Tensor scale;    // fp32 [1, 1]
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

  Signature signature();
  template <class Run>
  void run_parts(const Run& run) const {
    if (const auto* forward = std::get_if<Activation>(&prologue)) run(*forward);
    if (const auto* backward = std::get_if<ActivationBackward>(&prologue)) run(*backward);
    run(Quantize{.in = in, .last_scale = last_scale, .out = out});
  }
  bool is_plain() const { return prologue.index() == 0; }
};

// The least power of 4 (for e4m3) or of 256 (for e5m2, which has range to spare) at which `peak`
// fits the type. With such wide steps, a tensor's scale seldom changes from one batch to the next.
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
