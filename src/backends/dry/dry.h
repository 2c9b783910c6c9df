#pragma once

#include "backends/cuda/attention_workspace.h"
#include "ops/backend.h"

namespace weft {

// Computes nothing and holds no data: running a job on it checks every shape, and gives the job's
// memory. Downloads give zeros.
class DryBackend : public Backend {
 public:
  // The workspace is for batches within `limits`, however few tokens it is shown.
  explicit DryBackend(DeviceInfo imitated, cuda::BatchLimits limits = {});

  const DeviceInfo& info() const override { return info_; }
  bool holds_data() const override { return false; }
  void execute(const ops::Op& op) override;
  Memory allocate_uncounted(int64_t bytes) override;
  void upload(const Tensor& /*host*/, const Tensor& /*device*/) override {}
  void download(const Tensor& device, const Tensor& host) override;
  Memory pin_uncounted(int64_t bytes) override;
  std::unique_ptr<Awaitable> start_copy(const Tensor& from, const Tensor& to,
                                        Toward toward) override;

  bool is_pinned(const Tensor& tensor) const;
  // The most that any operation so far would have asked of a back end's own workspace.
  int64_t workspace_bytes() const { return workspace_; }

 private:
  DeviceInfo info_;
  cuda::BatchLimits limits_;
  int64_t workspace_ = 0;
};

}  // namespace weft
