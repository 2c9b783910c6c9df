#pragma once

// Operations that do several things in one pass over memory. Each is defined by its parts, which a
// back end without a kernel for the whole runs one after another.

#include <variant>

#include "ops/layers.h"
#include "ops/matmul.h"

namespace weft::ops {

using Pointwise = std::variant<std::monostate, Activation, ActivationBackward>;

// product.out (+)= product + thin_a · thin_b; then `after`, which reads
// product.out. An ActivationBackward uses it up, unless that is also its `out`.
struct FusedMatmul {
  Matmul product;
  Tensor thin_a, thin_b;  // Optional, together, in out's type: an adapter's two factors.
  Pointwise after;
  Product thin_form = Product::kABt;

  Signature signature();
  template <class Run>
  void run_parts(const Run& run) const {
    Matmul main = product;
    if (thin_a) {  // First, so that only the product with time to spare reads `out`.
      run(Matmul{.form = thin_form,
                 .a = thin_a,
                 .b = thin_b,
                 .out = main.out,
                 .accumulate = main.accumulate});
      main.accumulate = true;
    }
    run(main);
    if (const auto* forward = std::get_if<Activation>(&after)) run(*forward);
    if (const auto* backward = std::get_if<ActivationBackward>(&after)) run(*backward);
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

// out = in, after `before` has computed that. The scale is next_scale() of `guess` and in's largest
// magnitude, and becomes the next guess. So nothing is ever clipped, and yet a back end can usually
// round the values in the very pass that finds the largest.
struct Quantize {
  Pointwise before;
  Tensor in;
  bool keeps_in = true;  // Otherwise `before` may leave it undefined.
  Tensor guess;          // fp32 [1, 1]; 0 at first.
  Quantized out;

  Signature signature();
  template <class Run>
  void run_parts(const Run& run) const {
    if (const auto* forward = std::get_if<Activation>(&before)) run(*forward);
    if (const auto* backward = std::get_if<ActivationBackward>(&before)) run(*backward);
    run(Quantize{.in = in, .guess = guess, .out = out});
  }
  bool is_plain() const { return before.index() == 0; }
};

// A power of two. The guess stays while `peak` fits under the type's largest value and wastes
// little of its range; a new one leaves room both ways. e5m2 has range to spare, and gradients need
// it.
WEFT_SCALAR float next_scale(float guess, float peak, DType type) {
  const float largest = type == DType::kE4M3 ? 448 : 57344;
  const float waste = type == DType::kE4M3 ? 8 : 1024, room = type == DType::kE4M3 ? 2 : 16;
  if (peak <= guess * largest && peak * waste > guess * largest) return guess;
  if (peak == 0) return 1;
  if (!(peak < INFINITY)) return peak;  // The products then aren't finite either.
  const auto bits = bits_as<uint32_t>(fmaxf(peak / largest * room, 0x1p-120F));
  return bits_as<float>((bits + 0x7fffffU) & 0x7f800000U);
}

}  // namespace weft::ops
