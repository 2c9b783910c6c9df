#include "backends/trace/ceilings.h"

#include <algorithm>
#include <array>

#include "core/units.h"

namespace weft::trace {
namespace {

// The least of a few runs, of which the first may compile a kernel. All are queued before any is
// read, so that a device doesn't wait for the host between them.
double best_seconds(Backend& backend, const ops::Op& op) {
  std::array<std::unique_ptr<Backend::Mark>, 7> marks = {backend.mark()};
  for (size_t run = 1; run < marks.size(); ++run) {
    backend.run(op);
    marks[run] = backend.mark();
  }
  double best = HUGE_VAL;
  for (size_t run = 1; run < marks.size(); ++run)
    best = std::min(best, marks[run]->seconds_since(*marks[run - 1]));
  return best;
}

}  // namespace

double measure_flops_per_s(Backend& backend, DType dtype) {
  double best = 0;
  for (int64_t side = 512; side <= 8192; side *= 2) {
    const Tensor in = backend.allocate(storage_type(dtype), side, side);
    backend.run(
        ops::FillNormal{.out = in, .pitch = side});  // Zeros draw less power, and run faster.
    ops::Matmul matmul{.a = in, .b = in, .out = backend.allocate(in.dtype, side, side)};
    if (is_fp8(dtype)) {
      matmul.a = matmul.b = backend.allocate(dtype, side, side);
      matmul.a_scale = matmul.b_scale = backend.allocate(DType::kF32, 1, 1);
      const ops::Quantized out{.values = matmul.a, .scale = matmul.a_scale};
      backend.run(ops::Quantize{in, {out, backend.zeros(DType::kF32, 1, 1)}});
    }
    const double seconds = best_seconds(backend, matmul);
    best = std::max(best, matmul.signature().flops / seconds);
    if (seconds > 0.03) break;
  }
  return best;
}

// A copy suits some devices best, and an update in place others.
double measure_bytes_per_s(Backend& backend) {
  const int64_t rows = ceil_div(std::min(128 * kMiB, backend.info().memory / 16), 4 * 4096);
  const auto fresh = [&] { return backend.zeros(DType::kF32, rows, 4096); };
  const Tensor a = fresh(), b = fresh(), c = fresh(), d = fresh();
  double best = 0;
  for (ops::Op op : {ops::Op(ops::Copy{a, b}),
                     ops::Op(ops::AdamW{{.eps = 1}, a.flat(), b.flat(), c.flat(), d.flat()})}) {
    const auto bytes = static_cast<double>(ops::signature_of(op).bytes());
    best = std::max(best, bytes / best_seconds(backend, op));
  }
  return best;
}

}  // namespace weft::trace
