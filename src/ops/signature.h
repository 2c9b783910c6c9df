#pragma once

#include <string_view>
#include <vector>

#include "core/tensor.h"

namespace weft::ops {

enum class Access : uint8_t {
  kRead,
  kWrite,
  kUpdate,
  kPrivate,  // Room, or what a forward passes to its backward. The back end uses it as it likes.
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
  double flops = 0;  // Of its matmuls, or one for each element.

  Argument& named(std::string_view argument);
  // Fails, with the expected and the actual shape, if an argument doesn't fit.
  void check() const;
  // The least traffic to memory: each input read once, and each output written once.
  int64_t bytes() const;
};

// What signatures are written with.

using enum Access;
using enum DType;

// An argument of this type and shape.
inline Argument shaped(std::string_view name, Tensor& tensor, Access access, DType dtype,
                       int64_t rows, int64_t cols) {
  return {name, &tensor, access, dtype, rows, cols};
}
// One of the same type and shape as `model`, which is itself where nothing else decides.
inline Argument like(std::string_view name, Tensor& tensor, Access access, const Tensor& model) {
  return shaped(name, tensor, access, model.dtype, model.rows, model.cols);
}
inline Argument optional(Argument argument, bool needed_now = false) {
  argument.needed = needed_now;
  return argument;
}
inline Argument strided(Argument argument) {
  argument.strided = true;
  return argument;
}
inline Argument indices(std::string_view name, Tensor& tensor, int64_t count) {
  return shaped(name, tensor, kRead, kI32, 1, count);
}
// A list of `count` plain structs, each in a row of int32.
template <class Record>
Argument records(std::string_view name, Tensor& tensor, int64_t count) {
  return shaped(name, tensor, kRead, kI32, count, sizeof(Record) / sizeof(int32_t));
}
template <class Record>
const Record* records_in(const Tensor& tensor) {
  return reinterpret_cast<const Record*>(tensor.memory.get());
}
inline Argument parameter_gradient(std::string_view name, Tensor& tensor, int64_t count) {
  return optional(shaped(name, tensor, kUpdate, kF32, 1, count));
}

inline Access written(bool accumulate) { return accumulate ? kUpdate : kWrite; }
inline bool present(const Tensor& tensor) { return static_cast<bool>(tensor); }
inline double elements(const Tensor& tensor) { return static_cast<double>(tensor.size()); }

// For a rule that no shape expresses. Fails with `message` if it doesn't hold.
void require(bool holds, std::string_view message);

}  // namespace weft::ops
