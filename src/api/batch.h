#pragma once

// Behind weft/gemm.h: both of its forms and all of its types become a list of Batch.

#include "ops/backend.h"
#include "ops/gemm.h"
#include "weft/gemm.h"

namespace weft::blas {

struct Device::State {
  std::unique_ptr<Backend> backend;
  Tensor addresses;  // The grouped form's lists. It only grows.
};

struct Types {
  ops::Number in, out;

  bool complex() const { return in == ops::Number::kC32 || in == ops::Number::kC64; }
  bool in_double() const { return in == ops::Number::kF64 || in == ops::Number::kC64; }
};

struct Matrices {
  const void* first = nullptr;
  int64_t stride = 0;
  std::span<void* const> list;  // In the grouped form.
};

struct Batch {
  Product product;
  int64_t count = 0;
  Matrices a, b, c;
  int64_t group = -1;  // Its place in the grouped form.

  bool grouped() const { return group >= 0; }
  bool writes() const { return count > 0 && product.m > 0 && product.n > 0; }
  bool reads() const { return writes() && product.k > 0 && product.alpha != 0.0; }
};

// Refuses a bad argument, by its name.
void check(Types types, std::span<const Batch> batches);
// Checks all the batches, and then queues them.
void run(Device& device, Types types, std::span<const Batch> batches);

}  // namespace weft::blas
