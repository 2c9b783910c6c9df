#include "backends/dry/dry.h"

#include <algorithm>
#include <array>

#include "core/units.h"

namespace weft {
namespace {

constexpr int64_t kPinnedOffset = int64_t{1} << 61;  // Above all views of the device's memory.

// Holds the tensors, so that a dry run frees them when a real one would.
struct HeldCopy : Awaitable {
  HeldCopy(const Tensor& from, const Tensor& to) : tensors{from, to} {}
  void wait() override {}
  std::array<Tensor, 2> tensors;
};

int64_t workspace_of(const ops::Op& op, const DeviceInfo& device, const cuda::BatchLimits& limits) {
  if (device.kind().workspace == DeviceKind::Workspace::kNone) return 0;
  constexpr int64_t kMatmuls = 32 * kMiB;
  if (const auto* forward = std::get_if<ops::Attention>(&op))
    return kMatmuls + cuda::attention_workspace(*forward, limits);
  if (const auto* backward = std::get_if<ops::AttentionBackward>(&op))
    return kMatmuls + cuda::attention_workspace(*backward, limits);
  return kMatmuls;
}

}  // namespace

DryBackend::DryBackend(DeviceInfo imitated, cuda::BatchLimits limits)
    : info_(std::move(imitated)),
      limits_(limits),
      workspace_(workspace_of(ops::Fill(), info_, limits)) {}

void DryBackend::execute(const ops::Op& op) {
  workspace_ = std::max(workspace_, workspace_of(op, info_, limits_));
}

Memory DryBackend::allocate_uncounted(int64_t /*bytes*/) {
  // Views are offsets from some address, and are never followed.
  return {Memory(), reinterpret_cast<std::byte*>(this)};
}

Memory DryBackend::pin_uncounted(int64_t bytes) {
  return {Memory(), allocate_uncounted(bytes).get() + kPinnedOffset};
}

bool DryBackend::is_pinned(const Tensor& tensor) const {
  return tensor.memory.get() - reinterpret_cast<const std::byte*>(this) >= kPinnedOffset;
}

std::unique_ptr<Awaitable> DryBackend::start_copy(const Tensor& from, const Tensor& to,
                                                  Toward /*toward*/) {
  return std::make_unique<HeldCopy>(from, to);
}

void DryBackend::download(const Tensor& /*device*/, const Tensor& host) {
  std::memset(host.data(), 0, host.bytes());
}

}  // namespace weft
