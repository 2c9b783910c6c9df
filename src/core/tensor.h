#pragma once

#include <cstddef>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/numbers.h"

namespace weft {

enum class DType : uint8_t { kF32, kBF16, kF16, kI32, kE4M3, kE5M2 };

int64_t size_of(DType dtype);
std::string_view name_of(DType dtype);
// For code that is given a type which it has no case for.
[[noreturn]] void fail_unsupported(DType dtype);
inline bool is_fp8(DType dtype) { return dtype == DType::kE4M3 || dtype == DType::kE5M2; }
// The dtype of weights and activations in a job whose matmuls have this precision.
inline DType storage_type(DType precision) { return is_fp8(precision) ? DType::kBF16 : precision; }

// Bytes on the host or a device, freed when their last view is destroyed.
using Memory = std::shared_ptr<std::byte>;

// Uninitialised and aligned for any vector unit. Fails with a message when memory is short.
Memory allocate_host(int64_t bytes);

// A view of a row-major matrix; a vector is one row. Copies share the memory and keep it alive.
// The default tensor is absent, which is how optional arguments are left out.
struct Tensor {
  Memory memory;
  DType dtype = DType::kF32;
  int64_t rows = 0;
  int64_t cols = 0;
  int64_t stride = 0;  // Elements from one row to the next.

  static Tensor over(Memory memory, DType dtype, int64_t rows, int64_t cols);
  static Tensor on_host(DType dtype, int64_t rows, int64_t cols);
  // Views of memory that the caller keeps alive.
  static Tensor borrow(const void* data, DType dtype, int64_t rows, int64_t cols);
  static Tensor borrow(std::span<const float> values);
  static Tensor borrow(std::span<const int32_t> values);

  explicit operator bool() const { return cols > 0; }
  int64_t size() const { return rows * cols; }
  int64_t bytes() const { return size() * size_of(dtype); }
  bool contiguous() const { return stride == cols || rows <= 1; }

  template <class T = void>
  T* data() const {
    return static_cast<T*>(static_cast<void*>(memory.get()));
  }
  template <class T>
  T* row(int64_t index) const {
    return data<T>() + index * stride;
  }

  Tensor slice_rows(int64_t first, int64_t count) const;
  Tensor slice_cols(int64_t first, int64_t count) const;
  Tensor reshape(int64_t new_rows, int64_t new_cols) const;
  Tensor flat() const { return reshape(1, size()); }

  // Such as "bf16[1024, 768]".
  std::string describe() const;
};

// Copies between host tensors of one shape, converting among the floating-point types. The
// memory need not be aligned, as in a mapped file.
void convert_on_host(const Tensor& from, const Tensor& to);

// A contiguous host copy in `dtype`, plain or transposed.
Tensor converted(const Tensor& host, DType dtype);
Tensor transposed(const Tensor& host, DType dtype);

std::vector<float> to_floats(const Tensor& host);

}  // namespace weft
