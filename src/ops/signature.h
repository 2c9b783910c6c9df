#pragma once

#include <string_view>
#include <vector>

#include "core/tensor.h"

namespace weft::ops {

enum class Access : uint8_t {
  kRead,
  kWrite,
  kUpdate,
  kPrivate,  // Passed from a forward to its backward, laid out as the back end likes.
};

// One tensor argument of an operation, and what it must look like.
struct Argument {
  std::string_view name;
  Tensor* tensor;
  Access access;
  DType dtype;
  int64_t rows, cols;
  bool needed = true;
  bool strided = false;  // May be a slice of columns. Otherwise it is contiguous.
};

// What checks, byte counts, dumps, logs and the conformance suite know of an operation.
struct Signature {
  std::string_view name;
  std::vector<Argument> arguments;
  double flops = 0;  // Of its matrix products, or one for each element.

  // Fails, with the expected and the actual shape, if an argument doesn't fit.
  void check() const;
  // The least traffic to memory: each input read once, and each output written once.
  int64_t bytes() const;
};

}  // namespace weft::ops
