#include "model/tape/offloading.h"

namespace weft {

Tensor PinnedPool::take(const Rows& rows, int64_t cols, DType dtype) {
  const int64_t bytes = rows.capacity * cols * size_of(dtype);
  auto idle = idle_.extract(bytes);
  const Memory block =
      idle ? idle.mapped() : rows.backend->allocate_pinned(dtype, rows.capacity, cols).memory;
  const auto give_back = [this, bytes, block](std::byte*) { idle_.emplace(bytes, block); };
  return Tensor::over({block.get(), give_back}, dtype, rows.count, cols);
}

class OffloadedValue {
 public:
  OffloadedValue(const Var& x, std::shared_ptr<OffloadedValue> earlier)
      : rows_(x.rows()), device_(x.value()), earlier_(std::move(earlier)) {
    if (earlier_) earlier_->take();
    host_ = x.pass().pinned->take(rows_, device_.cols, device_.dtype);
    copy_ = rows_.backend->start_copy(device_, host_, Backend::Toward::kHost);
  }

  Tensor read() {
    start_back();
    if (earlier_) std::exchange(earlier_, nullptr)->start_back();
    return take();
  }

 private:
  void start_back() {
    if (device_) return;
    device_ = rows_.matrix(host_.cols, host_.dtype);
    copy_ = rows_.backend->start_copy(host_, device_, Backend::Toward::kDevice);
  }

  // Ends the copy, and gives up the device's memory.
  Tensor take() {
    std::exchange(copy_, nullptr)->wait();
    return std::exchange(device_, {});
  }

  Rows rows_;
  Tensor device_, host_;
  std::unique_ptr<Awaitable> copy_;
  std::shared_ptr<OffloadedValue> earlier_;
};

SavedValue offloaded(const Var& x) {
  std::shared_ptr<OffloadedValue>& last = x.pass().last_offloaded;
  last = std::make_shared<OffloadedValue>(x, last);
  return [value = last] { return value->read(); };
}

}  // namespace weft
