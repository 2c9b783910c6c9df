#pragma once

// Norms and activations. Values are fp32 or bf16 throughout an operation, parameters' gradients are
// fp32 and are added to, and arithmetic is in fp32 or better.

#include "ops/math.h"
#include "ops/signature.h"

namespace weft::ops {

enum class NormKind : uint8_t { kLayer, kRms };

// sum = in + addend, rounded to its type; out = normalized(sum) * weight + bias.
struct Norm {
  NormKind kind = NormKind::kRms;
  float eps = 1e-5F;
  Tensor in;           // [tokens, width]
  Tensor addend, sum;  // Optional, together, and may be the same. Without them `in` is normalized.
  Tensor weight;       // [1, width]
  Tensor bias;         // Optional.
  Tensor out;
  Tensor stats;  // fp32 [tokens, 2]: the mean (0 for RMS), and 1 / sqrt(variance + eps).
  Signature signature();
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
  Signature signature();
};

// out = f(in). If `in` is twice as wide as `out`, it is [gate | up], and out = f(gate) * up.
struct Activation {
  Nonlinearity kind = Nonlinearity::kSilu;
  Tensor in, out;

  bool gated() const { return in.cols != out.cols; }
  Signature signature();
};

// grad_in may overwrite `in`, and `out` may overwrite grad_out.
struct ActivationBackward {
  Nonlinearity kind = Nonlinearity::kSilu;
  Tensor in, grad_out, grad_in;
  Tensor out;          // Optional: the forward result again, so that it needn't be kept.
  Tensor grad_in_sum;  // Optional, as in NormBackward.

  bool gated() const { return in.cols != grad_out.cols; }
  Signature signature();
};

}  // namespace weft::ops
