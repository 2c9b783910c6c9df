#include "backends/reference/values.h"

namespace weft::reference {

void multiply(const ops::Gemm& gemm) {
  ops::with_types(gemm, []<class Gemm>(const Gemm& all) {
    using Sum = typename Gemm::Sum;
    using Precise = std::conditional_t<std::is_same_v<Sum, float>, double, Sum>;
    for (int64_t i = 0; i < all.count; ++i) {
      const Gemm one = all.single(i);
      for (int64_t r = 0; r < one.m; ++r) {
        for (int64_t c = 0; c < one.n; ++c) {
          Precise sum{};
          for (int64_t d = 0; d < one.k; ++d)
            sum = sum + Precise(Gemm::load(one.a, r, d)) * Gemm::load(one.b, d, c);
          one.store(r, c, static_cast<Sum>(sum));
        }
      }
    }
  });
}

}  // namespace weft::reference
