#include "ops/backend.h"

#include <algorithm>
#include <chrono>

#include "core/activity.h"

namespace weft {
namespace {

struct HostMark : Backend::Mark {
  double seconds_since(const Mark& earlier) const override {
    return std::chrono::duration<double>(time - static_cast<const HostMark&>(earlier).time).count();
  }
  std::chrono::steady_clock::time_point time = std::chrono::steady_clock::now();
};

}  // namespace

void Backend::run(ops::Op op) {
  ops::signature_of(op).check();
  this_process().advance();
  execute(op);
}

Memory Backend::counted(const Memory& block, int64_t bytes, const std::shared_ptr<Usage>& usage) {
  usage->live += bytes;
  usage->peak = std::max(usage->peak, usage->live);
  return {block.get(), [block, usage, bytes](std::byte*) { usage->live -= bytes; }};
}

Memory Backend::allocate(int64_t bytes) {
  return counted(allocate_uncounted(bytes), bytes, usage_);
}

Tensor Backend::allocate_pinned(DType dtype, int64_t rows, int64_t cols) {
  const int64_t bytes = rows * cols * size_of(dtype);
  return Tensor::over(counted(pin_uncounted(bytes), bytes, pinned_usage_), dtype, rows, cols);
}

Tensor Backend::allocate(DType dtype, int64_t rows, int64_t cols) {
  return Tensor::over(allocate(rows * cols * size_of(dtype)), dtype, rows, cols);
}

Tensor Backend::zeros(DType dtype, int64_t rows, int64_t cols) {
  Tensor tensor = allocate(dtype, rows, cols);
  if (tensor.size() > 0) run(ops::Fill{.out = tensor});
  return tensor;
}

Tensor Backend::to_device(const Tensor& host) {
  Tensor device = allocate(host.dtype, host.rows, host.cols);
  upload(host.contiguous() ? host : converted(host, host.dtype), device);
  return device;
}

Tensor Backend::to_host(const Tensor& device) {
  // A slice of columns comes with what lies between its rows.
  const int64_t span = (device.rows - 1) * device.stride + device.cols;
  Tensor host = Tensor::on_host(device.dtype, 1, span);
  download(Tensor::over(device.memory, device.dtype, 1, span), host);
  return {host.memory, device.dtype, device.rows, device.cols, device.stride};
}

std::unique_ptr<Backend::Mark> Backend::mark() {
  finish();
  return std::make_unique<HostMark>();
}

}  // namespace weft
