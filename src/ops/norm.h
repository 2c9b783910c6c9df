#pragma once

// LayerNorm and RMSNorm. Values are fp32 or bf16 throughout an operation, parameters' gradients are
// fp32 and are added to, and arithmetic is in fp32 or better.

#include "kernels/launch.h"
#include "ops/signature.h"

namespace weft::ops {

enum class NormKind : uint8_t { kLayer, kRms };

// sum = in + addend, rounded to its type; out = normalized(sum) * (weight_offset + weight) + bias.
struct Norm {
  NormKind kind = NormKind::kRms;
  float eps = 1e-5F;
  Tensor in;           // [tokens, width]
  Tensor addend, sum;  // Optional, together, and may be the same. Without them `in` is normalized.
  Tensor weight;       // [1, width]
  Tensor bias;         // Optional.
  Tensor out;
  Tensor stats;             // fp32 [tokens, 2]: the mean (0 for RMS), and 1 / sqrt(variance + eps).
  float weight_offset = 0;  // 1 for Gemma, which stores a weight's distance from 1.

  Signature signature() {
    return {"norm",
            {like("in", in, kRead, in), optional(like("addend", addend, kRead, in), present(sum)),
             shaped("weight", weight, kRead, in.dtype, 1, in.cols),
             optional(like("bias", bias, kRead, weight)),
             optional(like("sum", sum, kWrite, in), present(addend)), like("out", out, kWrite, in),
             shaped("stats", stats, kWrite, kF32, in.rows, 2)},
            elements(in)};
  }
};

// grad_in = the gradient through the norm + grad_residual. It may overwrite either gradient.
struct NormBackward {
  NormKind kind = NormKind::kRms;
  Tensor in;  // What was normalized.
  Tensor weight, stats, grad_out;
  Tensor grad_residual;  // Optional.
  Tensor grad_in;
  Tensor grad_weight, grad_bias;  // Each optional.
  Tensor grad_in_sum;  // Optional: += grad_in's column sums, the gradient of a bias before it.
  float weight_offset = 0;

  Signature signature() {
    return {"norm_backward",
            {like("in", in, kRead, in), shaped("weight", weight, kRead, in.dtype, 1, in.cols),
             shaped("stats", stats, kRead, kF32, in.rows, 2), like("grad_out", grad_out, kRead, in),
             optional(like("grad_residual", grad_residual, kRead, in)),
             like("grad_in", grad_in, kWrite, in),
             parameter_gradient("grad_weight", grad_weight, in.cols),
             parameter_gradient("grad_bias", grad_bias, in.cols),
             parameter_gradient("grad_in_sum", grad_in_sum, in.cols)},
            elements(in)};
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher>
void launch(Launcher& launcher, const ops::Norm& op) {
  const View in = op.in, addend = op.addend, sum = op.sum, x = op.sum ? op.sum : op.in;
  const View weight = op.weight, bias = op.bias, out = op.out;
  const TypedView<float> stats = op.stats;
  const int width = op.in.cols;
  const bool centred = op.kind == ops::NormKind::kLayer;
  const float eps = op.eps, offset = op.weight_offset;
  for_each_row(launcher, op.in.rows, width, [=] WEFT_DEVICE(auto team, int64_t r) {
    if (sum) team.each(width, [&](int c) { sum.put(r, c, in(r, c) + addend(r, c)); });
    const float mean = centred ? team.mean(width, [&](int c) { return x(r, c); }) : 0;
    const float variance =
        team.mean(width, [&](int c) { return (x(r, c) - mean) * (x(r, c) - mean); });
    const float scale = 1 / sqrtf(variance + eps);
    team.each(width, [&](int c) {
      out.put(r, c, (x(r, c) - mean) * scale * (offset + weight(0, c)) + (bias ? bias(0, c) : 0));
    });
    if (!team.leads()) return;
    stats(r, 0) = mean;
    stats(r, 1) = scale;
  });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::NormBackward& op) {
  const View in = op.in, weight = op.weight, grad_out = op.grad_out;
  const View grad_residual = op.grad_residual, grad_in = op.grad_in;
  const TypedView<float> stats = op.stats;
  const int64_t rows = op.in.rows;
  const int width = op.in.cols;
  const bool centred = op.kind == ops::NormKind::kLayer;
  const float offset = op.weight_offset;
  // These come first, since grad_in may overwrite grad_out.
  add_column_sums(launcher, rows, op.grad_weight, [=] WEFT_DEVICE(int64_t r, int64_t c) {
    return grad_out(r, c) * (in(r, c) - stats(r, 0)) * stats(r, 1);
  });
  add_column_sums(launcher, rows, op.grad_bias, grad_out);
  for_each_row(launcher, rows, width, [=] WEFT_DEVICE(auto team, int64_t r) {
    const float mean = stats(r, 0), scale = stats(r, 1);
    const auto unit = [&](int c) { return (in(r, c) - mean) * scale; };
    const auto grad = [&](int c) { return grad_out(r, c) * (offset + weight(0, c)); };
    const float shift = centred ? team.mean(width, grad) : 0;
    const float along = team.mean(width, [&](int c) { return grad(c) * unit(c); });
    team.each(width, [&](int c) {
      const float through = (grad(c) - shift - unit(c) * along) * scale;
      grad_in.put(r, c, through + (grad_residual ? grad_residual(r, c) : 0));
    });
  });
  add_column_sums(launcher, rows, op.grad_in_sum, grad_in);
}

}  // namespace weft::kernels
