#include "backends/trace/ceilings.h"

#include <algorithm>

#include "core/units.h"

namespace weft::trace {
namespace {

// The least of a few runs, of which the first may compile a kernel.
double best_seconds(Backend& backend, const ops::Op& op) {
  double best = HUGE_VAL;
  for (int run = 0; run < 4; ++run) {
    const auto start = backend.mark();
    backend.run(op);
    best = std::min(best, backend.mark()->seconds_since(*start));
  }
  return best;
}

}  // namespace

double measure_flops_per_s(Backend& backend, DType dtype) {
  double best = 0;
  for (int64_t side = 512; side <= 8192; side *= 2) {
    const Tensor in = backend.allocate(dtype, side, side);
    backend.run(
        ops::FillNormal{.out = in, .pitch = side});  // Zeros draw less power, and run faster.
    ops::Matmul product{.a = in, .b = in, .out = backend.allocate(dtype, side, side)};
    const double seconds = best_seconds(backend, product);
    best = std::max(best, product.signature().flops / seconds);
    if (seconds > 0.03) break;
  }
  return best;
}

double measure_bytes_per_s(Backend& backend) {
  const int64_t rows = std::min(256 * kMiB, backend.info().memory / 8) / 4096 / 4;
  const Tensor a = backend.zeros(DType::kF32, rows, 4096),
               b = backend.zeros(DType::kF32, rows, 4096);
  double best = 0;
  for (const bool accumulate : {false, true}) {
    ops::Copy copy{a, b, accumulate};
    best =
        std::max(best, static_cast<double>(copy.signature().bytes()) / best_seconds(backend, copy));
  }
  return best;
}

}  // namespace weft::trace
