#include "backends/reference/reference.h"

#include <algorithm>
#include <numeric>

#include "backends/reference/attention.h"
#include "backends/reference/experts.h"
#include "backends/reference/layers.h"
#include "backends/reference/linear_attention.h"
#include "backends/reference/losses.h"
#include "backends/reference/optimizers.h"
#include "backends/reference/rows.h"
#include "backends/reference/sampling.h"
#include "kernels/host.h"
#include "ops/dispatch.h"
#include "ops/host_backend.h"

namespace weft {
namespace reference {

double get(const Tensor& tensor, int64_t row, int64_t col) {
  if (tensor.dtype == DType::kBF16) return tensor.row<BFloat16>(row)[col];
  if (tensor.dtype == DType::kE4M3) return tensor.row<E4M3>(row)[col];
  if (tensor.dtype == DType::kE5M2) return tensor.row<E5M2>(row)[col];
  if (tensor.dtype == DType::kF32) return tensor.row<float>(row)[col];
  fail_unsupported(tensor.dtype);
}

void put(const Tensor& tensor, int64_t row, int64_t col, double value, bool accumulate) {
  const auto result = static_cast<float>(accumulate ? value + get(tensor, row, col) : value);
  if (tensor.dtype == DType::kBF16) {
    tensor.row<BFloat16>(row)[col] = BFloat16(result);
  } else if (tensor.dtype == DType::kE4M3) {
    tensor.row<E4M3>(row)[col] = E4M3(result);
  } else if (tensor.dtype == DType::kE5M2) {
    tensor.row<E5M2>(row)[col] = E5M2(result);
  } else if (tensor.dtype == DType::kF32) {
    tensor.row<float>(row)[col] = result;
  } else {
    fail_unsupported(tensor.dtype);
  }
}

Vector get_row(const Tensor& tensor, int64_t row) { return get_row(tensor, row, 0, tensor.cols); }

Vector get_row(const Tensor& tensor, int64_t row, int64_t first, int64_t count) {
  Vector values(count);
  for (int64_t i = 0; i < count; ++i) values[i] = get(tensor, row, first + i);
  return values;
}

void put_row(const Tensor& tensor, int64_t row, const Vector& values, int64_t first) {
  for (int64_t i = 0; i < std::ssize(values); ++i) put(tensor, row, first + i, values[i]);
}

void add_to(const Tensor& tensor, const Vector& values) {
  for (int64_t i = 0; i < tensor.cols; ++i) put(tensor, 0, i, values[i], true);
}

double dot(const Vector& a, const Vector& b) {
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0);
}

double softmax(Vector& scores) {
  const double largest = std::ranges::max(scores);
  double total = 0;
  for (double& score : scores) {
    score = std::exp(score - largest);
    total += score;
  }
  for (double& score : scores) score /= total;
  return largest + std::log(total);
}

class ReferenceBackend : public HostBackend {
 public:
  ReferenceBackend() : HostBackend("reference", "plain loops in double", DType::kF32) {}

  // An operation that the headers of this folder lack runs its portable kernel.
  void execute(const ops::Op& op) override {
    ops::dispatch(op, kernels::HostLauncher(),
                  [](const auto& own) -> decltype(reference::execute(own)) {
                    return reference::execute(own);
                  });
  }
  bool gemm(const ops::Gemm& gemm) override {
    if (!gemm.vendor_only) multiply(gemm);
    return !gemm.vendor_only;
  }
  // Whoever reads the copy too early gets NaNs.
  std::unique_ptr<Awaitable> start_copy(const Tensor& from, const Tensor& to,
                                        Toward toward) override {
    std::fill_n(to.memory.get(), to.bytes(), std::byte{0xFF});
    return HostBackend::start_copy(from, to, toward);
  }
};

}  // namespace reference

std::unique_ptr<Backend> open_reference() {
  return std::make_unique<reference::ReferenceBackend>();
}

}  // namespace weft
