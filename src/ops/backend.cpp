#include "ops/backend.h"

#include <algorithm>
#include <chrono>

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
  execute(op);
}

Memory Backend::allocate(int64_t bytes) {
  const Memory block = allocate_uncounted(bytes);
  usage_->live += bytes;
  usage_->peak = std::max(usage_->peak, usage_->live);
  return {block.get(), [block, usage = usage_, bytes](std::byte*) { usage->live -= bytes; }};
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
