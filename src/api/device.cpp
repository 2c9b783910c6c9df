#include "api/batch.h"
#include "backends/devices.h"
#include "core/error.h"

namespace weft::blas {
namespace {

// Back ends move tensors, whose smallest element has two bytes.
Tensor pairs_at(const void* data, int64_t bytes) {
  return Tensor::borrow(data, DType::kF16, 1, bytes / 2);
}

// The aligned pair of bytes on the device that holds the last of an odd number.
struct LastByte {
  LastByte(Backend& backend, const void* device, int64_t bytes)
      : place((reinterpret_cast<uintptr_t>(device) + bytes - 1) % 2),
        pair(pairs_at(static_cast<const std::byte*>(device) + bytes - 1 - place, 2)),
        copy(backend.to_host(pair)) {}

  std::byte& value() const { return copy.data<std::byte>()[place]; }

  int64_t place;
  Tensor pair, copy;
};

void check_size(const char* name, int64_t size) {
  if (size < 0) refuse("Device: `{}` is {}, and can't be negative.", name, size);
}

}  // namespace

Device::Device(std::string_view name) : state_(new State{open_device(name)}) {}

Device::~Device() = default;

std::shared_ptr<void> Device::allocate_bytes(int64_t count, int64_t each) {
  check_size("count", count);
  if (count > (int64_t{1} << 56) / each)
    refuse("Device: `count` is {}, more than any memory holds.", count);
  return state_->backend->allocate(round_up(count * each + 1, 2));
}

void Device::upload(const void* host, void* device, int64_t bytes) {
  check_size("bytes", bytes);
  Backend& backend = *state_->backend;
  if (bytes > 1) backend.upload(pairs_at(host, bytes), pairs_at(device, bytes));
  if (bytes % 2 == 0) return;
  const LastByte last(backend, device, bytes);
  last.value() = static_cast<const std::byte*>(host)[bytes - 1];
  backend.upload(last.copy, last.pair);
}

void Device::download(const void* device, void* host, int64_t bytes) {
  check_size("bytes", bytes);
  Backend& backend = *state_->backend;
  if (bytes > 1) backend.download(pairs_at(device, bytes), pairs_at(host, bytes));
  if (bytes % 2 != 0)
    static_cast<std::byte*>(host)[bytes - 1] = LastByte(backend, device, bytes).value();
}

void Device::finish() { state_->backend->finish(); }

}  // namespace weft::blas
