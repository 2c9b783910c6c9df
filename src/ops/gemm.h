#pragma once

// Batched matmuls as back ends see them: checked, row-major, and with their types as values.
// Device compilers include this too.

#include <cmath>
#include <type_traits>

#include "core/numbers.h"
#include "ops/matmul.h"

namespace weft::ops {

template <class T>
struct Complex {
  T re, im;

  WEFT_SCALAR Complex operator+(Complex z) const { return {re + z.re, im + z.im}; }
  WEFT_SCALAR Complex operator*(Complex z) const {
    return {re * z.re - im * z.im, re * z.im + im * z.re};
  }
  WEFT_SCALAR bool is(T real) const { return re == real && im == 0; }
};

enum class Number : uint8_t { kI8, kI32, kF16, kBF16, kF32, kF64, kC32, kC64 };

int64_t size_of(Number number);

// One of A, B and C, throughout a batch.
struct Operand {
  void* first = nullptr;
  int64_t ld = 0;
  bool transposed = false, conjugated = false;
  int64_t stride = 0;
  // In place of `first` and `stride`: each matrix's address, listed on the device and on the host.
  void* const* list = nullptr;
  void* const* host_list = nullptr;

  // The elements from one row of op(X) to the next, and from one column to the next.
  WEFT_SCALAR int64_t row_step() const { return transposed ? 1 : ld; }
  WEFT_SCALAR int64_t col_step() const { return transposed ? ld : 1; }
  template <class T>
  WEFT_SCALAR T* matrix(int64_t index) const {
    return list != nullptr ? static_cast<T*>(list[index]) : static_cast<T*>(first) + index * stride;
  }
  template <class T>
  WEFT_SCALAR T& at(int64_t row, int64_t col) const {
    return static_cast<T*>(first)[row * row_step() + col * col_step()];
  }
};

struct GemmShape {
  int64_t m = 0, n = 0, k = 0;  // Only k may be 0.
  int64_t count = 1;
  Operand a, b, c;
  const void* bias = nullptr;  // Optional, from Matmul: n values of C's type, added to each row.
};

// `count` matmuls C = alpha * op(A) * op(B) + beta * C. With beta = 0, C is not read.
struct Gemm : GemmShape {
  Number in = Number::kF32, out = Number::kF32;
  Complex<double> alpha{1, 0}, beta{0, 0};
  // For benchmarks: hand the arguments to the vendor's library as they are, or do nothing.
  bool vendor_only = false;

  // The same matmul, without its `groups`.
  static Gemm of(const Matmul& op);
  // One matmul of the batch.
  Gemm single(int64_t index) const;
  // The largest power of two, up to 256, that divides the address of every row.
  int64_t alignment() const;
  // Whether int8 sums can be formed in C itself, as int32, and then be finished in place.
  bool sums_fit_in_c() const { return beta.is(0) && k < (1 << 17); }
};

// Factors are widened to Factor, their products summed in Sum, and the sum scaled in Scalar.
template <class In>
struct Arithmetic {
  using Factor = std::conditional_t<sizeof(In) == 2, float, In>;
  using Sum = Factor;
  using Scalar = Factor;
};
template <>
struct Arithmetic<int8_t> {
  using Factor = int32_t;
  using Sum = int64_t;
  using Scalar = double;
};

// A Gemm for kernels of our own, which all load and store through it.
template <class InType, class OutType>
struct TypedGemm : GemmShape {
  using In = InType;
  using Out = OutType;
  using Factor = typename Arithmetic<In>::Factor;
  using Sum = typename Arithmetic<In>::Sum;
  using Scalar = typename Arithmetic<In>::Scalar;
  static constexpr bool kComplex = !std::is_arithmetic_v<Factor>;

  explicit TypedGemm(const Gemm& gemm)
      : GemmShape(gemm),
        alpha(scalar(gemm.alpha)),
        beta(scalar(gemm.beta)),
        reads_c(!gemm.beta.is(0)) {}

  // One matmul of the batch, for the functions that follow.
  WEFT_SCALAR TypedGemm single(int64_t index) const {
    TypedGemm one = *this;
    one.a.first = a.matrix<In>(index);
    one.b.first = b.matrix<In>(index);
    one.c.first = c.matrix<Out>(index);
    return one;
  }

  static WEFT_SCALAR Factor load(const Operand& x, int64_t row, int64_t col) {
    Factor value = x.at<In>(row, col);  // NOLINT(bugprone-signed-char-misuse): int8 is a number.
    if constexpr (kComplex) value.im = x.conjugated ? -value.im : value.im;
    return value;
  }

  WEFT_SCALAR void store(int64_t row, int64_t col, Sum sum) const {
    Out& out = static_cast<Out*>(c.first)[row * c.ld + col];
    Scalar value = alpha * static_cast<Scalar>(sum);
    if (reads_c) value = value + beta * static_cast<Scalar>(out);
    if (bias != nullptr) value = value + static_cast<Scalar>(static_cast<const Out*>(bias)[col]);
    if constexpr (std::is_same_v<Out, int32_t>) {
      out = std::isnan(value) ? 0 : static_cast<Out>(rint(fmin(fmax(value, -0x1p31), 0x1p31 - 1)));
    } else {
      out = static_cast<Out>(value);
    }
  }

  // After a library has left an int32 sum in this element of C.
  WEFT_SCALAR void finish_in_place(int64_t row, int64_t col) const {
    store(row, col, bits_as<int32_t>(c.at<Out>(row, col)));
  }

  Scalar alpha, beta;
  bool reads_c;

 private:
  static Scalar scalar(Complex<double> z) {
    if constexpr (kComplex) {
      return {static_cast<decltype(Scalar::re)>(z.re), static_cast<decltype(Scalar::re)>(z.im)};
    } else {
      return static_cast<Scalar>(z.re);
    }
  }
};

// The table of types: calls visit(TypedGemm<In, Out>(gemm)).
template <class Visitor>
void with_types(const Gemm& gemm, const Visitor& visit) {
  const bool to_float = gemm.out == Number::kF32;
  switch (gemm.in) {
    case Number::kI8:
      return to_float ? visit(TypedGemm<int8_t, float>(gemm))
                      : visit(TypedGemm<int8_t, int32_t>(gemm));
    case Number::kF16:
      return to_float ? visit(TypedGemm<Half, float>(gemm)) : visit(TypedGemm<Half, Half>(gemm));
    case Number::kBF16:
      return to_float ? visit(TypedGemm<BFloat16, float>(gemm))
                      : visit(TypedGemm<BFloat16, BFloat16>(gemm));
    case Number::kF64:
      return visit(TypedGemm<double, double>(gemm));
    case Number::kC32:
      return visit(TypedGemm<Complex<float>, Complex<float>>(gemm));
    case Number::kC64:
      return visit(TypedGemm<Complex<double>, Complex<double>>(gemm));
    default:
      return visit(TypedGemm<float, float>(gemm));
  }
}

}  // namespace weft::ops
