#include "backends/cpu/cpu.h"

#include <fmt/core.h>

#include <algorithm>

#include "backends/cpu/gemm.h"
#include "backends/cpu/overrides.h"
#include "core/signals.h"
#include "kernels/host.h"
#include "ops/dispatch.h"
#include "ops/host_backend.h"

namespace weft {
namespace cpu {
namespace {

// A piece of a small tensor repays waking a thread, and one of a large tensor its own buffers too.
constexpr int64_t kLeastPiece = 1 << 12, kMostPiece = 1 << 14;

class CpuBackend : public HostBackend {
 public:
  CpuBackend()
      : HostBackend("cpu", fmt::format("{} threads, {}", thread_count(), vectors().unit),
                    has_bf16_matmuls() ? DType::kBF16 : DType::kF32) {}

  void execute(const ops::Op& op) override {
    const SignalsHeld held;
    ops::dispatch(op, kernels::HostLauncher(),
                  [](const auto& own) -> decltype(cpu::execute(own)) { return cpu::execute(own); });
  }
  bool gemm(const ops::Gemm& gemm) override {
    const SignalsHeld held;
    return multiply(gemm);
  }
};

}  // namespace

void RowBuffer::store(int64_t row, const float* values) {
  if (!floats_.empty()) {
    vectors().to_bf16(values, tensor_.row<BFloat16>(row), tensor_.cols);
  } else if (values != blank(row)) {
    std::copy_n(values, tensor_.cols, blank(row));
  }
}

Floats floats_of(const Tensor& tensor) {
  Floats values(tensor.size());
  RowBuffer rows(tensor);
  for (int64_t r = 0; r < tensor.rows; ++r) {
    std::copy_n(rows.load(r), tensor.cols, &values[r * tensor.cols]);
  }
  return values;
}

void parallel_rows(const Tensor& rows, const std::function<void(int64_t, int64_t)>& work) {
  const int64_t piece = std::clamp(ceil_div(rows.size(), thread_count()), kLeastPiece, kMostPiece);
  parallel_for(rows.rows, ceil_div(piece, rows.cols), work);
}

void parallel_rows_summing(
    const Tensor& rows, const std::vector<Tensor>& totals,
    const std::function<void(int64_t, int64_t, std::vector<Floats>&)>& work) {
  const int64_t grain = std::max<int64_t>(16, ceil_div(rows.rows, 128));
  std::vector<std::vector<Floats>> pieces(ceil_div(rows.rows, grain));
  parallel_for(rows.rows, grain, [&](int64_t begin, int64_t end) {
    std::vector<Floats>& sums = pieces[begin / grain];
    for (const Tensor& total : totals) sums.emplace_back(total.cols);
    work(begin, end, sums);
  });
  for (const std::vector<Floats>& sums : pieces) {
    for (size_t i = 0; i < totals.size(); ++i) {
      vectors().add_scaled(sums[i].data(), 1, totals[i].data<float>(), totals[i].cols);
    }
  }
}

}  // namespace cpu

std::unique_ptr<Backend> open_cpu() { return std::make_unique<cpu::CpuBackend>(); }

}  // namespace weft
