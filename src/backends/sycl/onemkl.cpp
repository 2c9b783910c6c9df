#include "backends/sycl/device.h"

#ifdef WEFT_ONEMKL
#include <oneapi/mkl/blas.hpp>
#include <oneapi/mkl/exceptions.hpp>

#include "core/error.h"

namespace weft::sycl_backend {
namespace {

namespace mkl = oneapi::mkl;

// oneMKL's name for one of our types.
template <class T>
T their_type(T);
[[maybe_unused]] sycl::half their_type(Half);
[[maybe_unused]] mkl::bfloat16 their_type(BFloat16);
template <class T>
std::complex<T> their_type(ops::Complex<T>);
template <class T>
using Theirs = decltype(their_type(T()));

mkl::transpose transpose_of(const ops::Operand& x) {
  if (!x.transposed) return mkl::transpose::nontrans;
  return x.conjugated ? mkl::transpose::conjtrans : mkl::transpose::trans;
}

template <class Gemm>
void call_onemkl(sycl::queue& queue, const Gemm& g) {
  using In = Theirs<typename Gemm::In>;
  using Out = Theirs<typename Gemm::Out>;
  using Scalar = std::conditional_t<sizeof(In) == 1, float, Theirs<typename Gemm::Scalar>>;
  using Given = std::conditional_t<std::is_same_v<Out, sycl::half>, Out, Scalar>;
  const auto scalar = [](auto value) {
    if constexpr (Gemm::kComplex) {
      return Given(value.re, value.im);
    } else {
      return Given(static_cast<Scalar>(value));
    }
  };
  const auto *a = static_cast<const In*>(g.a.first), *b = static_cast<const In*>(g.b.first);
  auto* c = static_cast<Out*>(g.c.first);
  if (g.count == 1) {
    mkl::blas::row_major::gemm(queue, transpose_of(g.a), transpose_of(g.b), g.m, g.n, g.k,
                               scalar(g.alpha), a, g.a.ld, b, g.b.ld, scalar(g.beta), c, g.c.ld);
  } else {
    mkl::blas::row_major::gemm_batch(queue, transpose_of(g.a), transpose_of(g.b), g.m, g.n, g.k,
                                     scalar(g.alpha), a, g.a.ld, g.a.stride, b, g.b.ld, g.b.stride,
                                     scalar(g.beta), c, g.c.ld, g.c.stride, g.count);
  }
}

}  // namespace

bool multiply_with_onemkl(Device& device, const ops::Gemm& gemm) {
  if (gemm.bias != nullptr) return false;
  // Its strided form takes no interleaved results. Those, and lists, go one by one if they are
  // large.
  if (gemm.c.list != nullptr || (gemm.count > 1 && gemm.c.stride < gemm.m * gemm.c.ld)) {
    if (gemm.m * gemm.n < 128 * 128) return false;
    for (int64_t i = 0; i < gemm.count; ++i) multiply(device, gemm.single(i));
    return true;
  }
  try {
    ops::with_types(gemm, [&](const auto& typed) { call_onemkl(device.queue, typed); });
  } catch (const mkl::unimplemented&) {
    return false;
  } catch (const mkl::unsupported_device&) {
    return false;
  } catch (const mkl::exception& error) {
    fail("oneMKL failed: {}", error.what());
  }
  return true;
}

}  // namespace weft::sycl_backend
#else
bool weft::sycl_backend::multiply_with_onemkl(Device&, const ops::Gemm&) { return false; }
#endif
