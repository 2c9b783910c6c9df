#include "core/tensor.h"

#include <sys/mman.h>

#include <algorithm>
#include <cstdlib>

#include "core/error.h"
#include "core/files.h"
#include "core/parallel.h"
#include "core/units.h"

namespace weft {
namespace {

template <class Visitor>
void with_float_type(DType dtype, const Visitor& visit) {
  switch (dtype) {
    case DType::kF32:
      return visit(float{});
    case DType::kBF16:
      return visit(BFloat16{});
    case DType::kF16:
      return visit(Half{});
    case DType::kE4M3:
      return visit(E4M3{});
    case DType::kE5M2:
      return visit(E5M2{});
    default:
      fail("{} is not a floating-point type", name_of(dtype));
  }
}

Tensor view_at(const Tensor& whole, int64_t element, int64_t rows, int64_t cols) {
  std::byte* start = whole.memory.get() + element * size_of(whole.dtype);
  return {Memory(whole.memory, start), whole.dtype, rows, cols, whole.stride};
}

}  // namespace

int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::kF32:
    case DType::kI32:
      return 4;
    case DType::kBF16:
    case DType::kF16:
      return 2;
    case DType::kE4M3:
    case DType::kE5M2:
      return 1;
  }
  fail("dtype {} has no size", static_cast<int>(dtype));
}

void fail_unsupported(DType dtype) { fail("this kernel doesn't take {}", name_of(dtype)); }

std::string_view name_of(DType dtype) {
  constexpr std::string_view kNames[] = {"fp32", "bf16", "fp16", "int32", "fp8", "e5m2"};
  return kNames[static_cast<int>(dtype)];
}

Memory allocate_host(int64_t bytes) {
  constexpr int64_t kHugePage = 2 * kMiB;
  const bool large = bytes >= 2 * kHugePage;
  void* data = nullptr;
  if (posix_memalign(&data, large ? kHugePage : 64, std::max<int64_t>(bytes, 1)) != 0) {
    fail("out of memory: {} more could not be allocated", format_bytes(bytes));
  }
  if (large) madvise(data, bytes, MADV_HUGEPAGE);
  return {static_cast<std::byte*>(data), [](std::byte* block) { std::free(block); }};
}

Tensor Tensor::over(Memory memory, DType dtype, int64_t rows, int64_t cols) {
  return {std::move(memory), dtype, rows, cols, cols};
}

Tensor Tensor::on_host(DType dtype, int64_t rows, int64_t cols) {
  return over(allocate_host(rows * cols * size_of(dtype)), dtype, rows, cols);
}

Tensor Tensor::borrow(const void* data, DType dtype, int64_t rows, int64_t cols) {
  return over(Memory(Memory(), static_cast<std::byte*>(const_cast<void*>(data))), dtype, rows,
              cols);
}

Tensor Tensor::borrow(std::span<const float> values) {
  return borrow(values.data(), DType::kF32, 1, std::ssize(values));
}

Tensor Tensor::borrow(std::span<const int32_t> values) {
  return borrow(values.data(), DType::kI32, 1, std::ssize(values));
}

Tensor Tensor::slice_rows(int64_t first, int64_t count) const {
  if (first < 0 || count < 0 || first + count > rows) {
    fail("rows {} to {} lie outside {}", first, first + count, describe());
  }
  return view_at(*this, first * stride, count, cols);
}

Tensor Tensor::slice_cols(int64_t first, int64_t count) const {
  if (first < 0 || count < 0 || first + count > cols) {
    fail("columns {} to {} lie outside {}", first, first + count, describe());
  }
  return view_at(*this, first, rows, count);
}

Tensor Tensor::reshape(int64_t new_rows, int64_t new_cols) const {
  if (!contiguous() || new_rows * new_cols != size()) {
    fail("{} cannot be viewed as [{}, {}]", describe(), new_rows, new_cols);
  }
  return over(memory, dtype, new_rows, new_cols);
}

std::string Tensor::describe() const {
  return fmt::format("{}[{}, {}]", name_of(dtype), rows, cols);
}

void convert_on_host(const Tensor& from, const Tensor& to) {
  if (from.rows != to.rows || from.cols != to.cols) {
    fail("{} cannot be copied into {}", from.describe(), to.describe());
  }
  constexpr int64_t kRun = 1 << 16;
  const int64_t runs_per_row = ceil_div(from.cols, kRun);
  const int64_t grain = ceil_div(kRun, std::max<int64_t>(from.cols, 1));
  parallel_for(from.rows * runs_per_row, grain, [&](int64_t begin, int64_t end) {
    for (int64_t run = begin; run < end; ++run) {
      const int64_t row = run / runs_per_row;
      const int64_t col = run % runs_per_row * kRun;
      const int64_t count = std::min(kRun, from.cols - col);
      const auto* in = from.data<std::byte>() + (row * from.stride + col) * size_of(from.dtype);
      auto* out = to.data<std::byte>() + (row * to.stride + col) * size_of(to.dtype);
      if (from.dtype == to.dtype) {
        std::memcpy(out, in, count * size_of(to.dtype));
        continue;
      }
      with_float_type(from.dtype, [&]<class From>(From value) {
        with_float_type(to.dtype, [&]<class To>(To) {
          for (int64_t i = 0; i < count; ++i) {
            std::memcpy(&value, in + i * sizeof(From), sizeof(From));
            const To result(static_cast<float>(value));
            std::memcpy(out + i * sizeof(To), &result, sizeof(To));
          }
        });
      });
    }
  });
}

Tensor converted(const Tensor& host, DType dtype) {
  Tensor result = Tensor::on_host(dtype, host.rows, host.cols);
  convert_on_host(host, result);
  return result;
}

Tensor transposed(const Tensor& host, DType dtype) {
  constexpr int64_t kTile = 32;
  const Tensor in = converted(host, dtype);
  Tensor out = Tensor::on_host(dtype, host.cols, host.rows);
  with_float_type(dtype, [&]<class T>(T) {
    parallel_for(out.rows, kTile, [&](int64_t begin, int64_t end) {
      for (int64_t c = 0; c < out.cols; ++c) {
        for (int64_t r = begin; r < end; ++r) out.row<T>(r)[c] = in.row<T>(c)[r];
      }
    });
  });
  return out;
}

std::vector<float> to_floats(const Tensor& host) {
  std::vector<float> values(host.size());
  convert_on_host(host, Tensor::borrow(values.data(), DType::kF32, host.rows, host.cols));
  return values;
}

// Defined here so that code which uses only files.h doesn't have to link OpenMP.
std::string_view bytes_of(const Tensor& contiguous_host) {
  return bytes_of(std::span(contiguous_host.flat().data<char>(), contiguous_host.bytes()));
}

}  // namespace weft
