#include "backends/dry/dry.h"

#include <algorithm>

#include "core/units.h"

namespace weft {
namespace {

int64_t workspace_of(const ops::Op& op, const DeviceInfo& device) {
  if (!device.name.starts_with("cuda")) return 0;
  constexpr int64_t kProducts = 32 * kMiB;
  const auto* attention = std::get_if<ops::AttentionBackward>(&op);
  if (attention == nullptr) return kProducts;
  // cuDNN sums q's gradient in fp32, and those of k and v for each query head before grouping.
  return kProducts + attention->q.size() * (attention->heads.group() > 1 ? 8 : 4);
}

}  // namespace

DryBackend::DryBackend(DeviceInfo imitated)
    : info_(std::move(imitated)), workspace_(workspace_of(ops::Fill(), info_)) {}

void DryBackend::execute(const ops::Op& op) {
  workspace_ = std::max(workspace_, workspace_of(op, info_));
}

Memory DryBackend::allocate_uncounted(int64_t /*bytes*/) {
  // Views are offsets from some address, and are never followed.
  return {Memory(), reinterpret_cast<std::byte*>(this)};
}

void DryBackend::download(const Tensor& /*device*/, const Tensor& host) {
  std::memset(host.data(), 0, host.bytes());
}

}  // namespace weft
