#pragma once

// Matmuls of a few rows with a matrix that streams from memory, such as a weight or a page of the
// KV cache. That matrix is read once, where it lies and in its own type, and nothing is set up for
// a shape. They run on the calling thread. A row's result doesn't depend on the other rows.

#include <span>

#include "core/tensor.h"

namespace weft::cpu {

// a [m, k] and b [n, k]. Either `a` is fp32, or both are bf16 and has_bf16_dots().
struct Factors {
  Tensor a, b;
};

// While they work, both fetch the memory from `ahead` on into the cache, as much of it as `b` has.
// It needn't be valid.
struct Streaming {
  // fp32 out [m, n] = the sum of each term's a · bᵀ. All terms have the first one's types.
  void (*multiply_transposed)(std::span<const Factors> terms, const Tensor& out, const void* ahead);
  // fp32 out [m, n] += fp32 a [m, k] · b [k, n]
  void (*add_product)(const Tensor& a, const Tensor& b, const Tensor& out, const void* ahead);
  bool has_bf16_dots;
};

// For the best vector unit that this processor has.
const Streaming& streaming();

}  // namespace weft::cpu
