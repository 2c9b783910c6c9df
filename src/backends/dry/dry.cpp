#include "backends/dry/dry.h"

#include <algorithm>

#include "core/units.h"

namespace weft {
namespace {

int64_t workspace_of(const ops::Op& op, const DeviceInfo& device, bool ragged) {
  if (!device.name.starts_with("cuda")) return 0;
  constexpr int64_t kProducts = 32 * kMiB;
  const auto* attention = std::get_if<ops::AttentionBackward>(&op);
  if (attention == nullptr) return kProducts;
  // cuDNN sums q's gradient in fp32, and those of k and v for each query head before grouping.
  const Tensor &q = attention->grad_q, &k = attention->grad_k;
  const bool grouped = attention->heads.group() > 1;
  if (!ragged) return kProducts + q.size() * (grouped ? 8 : 4);
  // For a ragged batch, some inputs and their gradients are also staged there.
  const bool stages_q = attention->q.stride != q.stride;
  return kProducts + (stages_q ? 8 * q.size() : 4 * q.rows * q.stride) +
         (grouped ? 8 * q.size() : 0) + (grouped || stages_q ? 8 * k.size() : 0);
}

}  // namespace

DryBackend::DryBackend(DeviceInfo imitated, bool ragged)
    : info_(std::move(imitated)),
      ragged_(ragged),
      workspace_(workspace_of(ops::Fill(), info_, ragged)) {}

void DryBackend::execute(const ops::Op& op) {
  workspace_ = std::max(workspace_, workspace_of(op, info_, ragged_));
}

Memory DryBackend::allocate_uncounted(int64_t /*bytes*/) {
  // Views are offsets from some address, and are never followed.
  return {Memory(), reinterpret_cast<std::byte*>(this)};
}

void DryBackend::download(const Tensor& /*device*/, const Tensor& host) {
  std::memset(host.data(), 0, host.bytes());
}

}  // namespace weft
