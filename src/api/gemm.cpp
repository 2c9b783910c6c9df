#include "api/batch.h"
#include "core/error.h"

namespace weft::blas {
namespace {

template <class T>
constexpr ops::Number number_of() {
  using enum ops::Number;
  if (std::is_integral_v<T>) return sizeof(T) == 1 ? kI8 : kI32;
  if (std::is_floating_point_v<T>) return sizeof(T) == 4 ? kF32 : kF64;
  if (sizeof(T) == 2) return std::is_same_v<T, Half> ? kF16 : kBF16;
  return sizeof(T) == 8 ? kC32 : kC64;
}

// A column-major matrix is its own transpose in row-major, and C' = op(B)' * op(A)'.
ops::Gemm row_major(Types types, const Batch& batch, void* const* lists) {
  const Product& p = batch.product;
  const auto operand = [&](const Matrices& x, int64_t ld, Transpose op, int64_t place) {
    return ops::Operand{const_cast<void*>(x.first),
                        ld,
                        op != Transpose::kNone,
                        op == Transpose::kConjugate && types.complex(),
                        x.stride,
                        batch.grouped() ? lists + place * batch.count : nullptr,
                        x.list.data()};
  };
  const auto scalar = [&](std::complex<double> z) -> ops::Complex<double> {
    if (types.in_double()) return {z.real(), z.imag()};
    return {static_cast<float>(z.real()), static_cast<float>(z.imag())};
  };
  ops::Gemm gemm{
      {p.m, p.n, batch.reads() ? p.k : 0, batch.count, operand(batch.a, p.lda, p.transa, 0),
       operand(batch.b, p.ldb, p.transb, 1), operand(batch.c, p.ldc, Transpose::kNone, 2)},
      types.in,
      types.out,
      scalar(batch.reads() ? p.alpha : 0),
      scalar(p.beta)};
  if (p.layout == Layout::kColumnMajor) {
    std::swap(gemm.m, gemm.n);
    std::swap(gemm.a, gemm.b);
  }
  return gemm;
}

// Each group's a, b and c in turn, on the device.
void* const* upload_lists(Device::State& state, std::span<const Batch> batches) {
  std::vector<void*> all;
  for (const Batch& batch : batches) {
    for (const Matrices& x : {batch.a, batch.b, batch.c})
      all.insert(all.end(), x.list.begin(), x.list.end());
  }
  if (all.empty()) return nullptr;
  const Tensor host =
      Tensor::borrow(static_cast<const void*>(all.data()), DType::kI32, 1, 2 * std::ssize(all));
  if (state.addresses.cols < host.cols)
    state.addresses = state.backend->allocate(DType::kI32, 1, host.cols);
  state.backend->upload(host, state.addresses.slice_cols(0, host.cols));
  return state.addresses.data<void* const>();
}

template <class T>
Matrices listed(std::span<T* const> list) {
  return {.list = {const_cast<void* const*>(reinterpret_cast<const void* const*>(list.data())),
                   list.size()}};
}

}  // namespace

void run(Device& device, Types types, std::span<const Batch> batches) {
  check(types, batches);
  Backend& backend = *device.state().backend;
  void* const* lists = upload_lists(device.state(), batches);
  for (const Batch& batch : batches) {
    if (batch.writes() && !backend.gemm(row_major(types, batch, lists))) {
      refuse("gemm_batch: {} has no double precision, which these types need. Use another device.",
             backend.info().name);
    }
    lists += 3 * batch.c.list.size();
  }
}

template <class In, class Out>
void detail::gemm_batch(Device& device, const Product& product, const Strided<In, Out>& matrices) {
  const Batch batch{product,
                    matrices.batch_size,
                    {matrices.a, matrices.stride_a},
                    {matrices.b, matrices.stride_b},
                    {matrices.c, matrices.stride_c}};
  run(device, {number_of<In>(), number_of<Out>()}, {&batch, 1});
}

template <class In, class Out>
void detail::gemm_batch(Device& device, std::span<const Group<In, Out>> groups) {
  std::vector<Batch> batches;
  for (const auto& [product, a, b, c] : groups) {
    batches.push_back(
        {product, std::ssize(c), listed(a), listed(b), listed(c), std::ssize(batches)});
  }
  run(device, {number_of<In>(), number_of<Out>()}, batches);
}

// NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types.
#define WEFT_GEMM_TYPES(In, Out)                                                      \
  template void detail::gemm_batch(Device&, const Product&, const Strided<In, Out>&); \
  template void detail::gemm_batch(Device&, std::span<const Group<In, Out>>)
// NOLINTEND(bugprone-macro-parentheses)
WEFT_GEMM_TYPES(int8_t, int32_t);
WEFT_GEMM_TYPES(int8_t, float);
WEFT_GEMM_TYPES(Half, Half);
WEFT_GEMM_TYPES(Half, float);
WEFT_GEMM_TYPES(BFloat16, BFloat16);
WEFT_GEMM_TYPES(BFloat16, float);
WEFT_GEMM_TYPES(float, float);
WEFT_GEMM_TYPES(double, double);
WEFT_GEMM_TYPES(std::complex<float>, std::complex<float>);
WEFT_GEMM_TYPES(std::complex<double>, std::complex<double>);

}  // namespace weft::blas
