#pragma once

#include "ops/backend.h"

namespace weft {

// What back ends that compute in the host's memory, before the call returns, have in common.
class HostBackend : public Backend {
 public:
  HostBackend(std::string name, std::string description, DType fastest);

  const DeviceInfo& info() const override { return info_; }
  Memory allocate_uncounted(int64_t bytes) override { return allocate_host(bytes); }
  void upload(const Tensor& host, const Tensor& device) override {
    convert_on_host(host.flat(), device.flat());
  }
  void download(const Tensor& device, const Tensor& host) override {
    convert_on_host(device.flat(), host.flat());
  }
  std::unique_ptr<Awaitable> start_copy(const Tensor& from, const Tensor& to,
                                        Toward toward) override;

 private:
  DeviceInfo info_;
};

}  // namespace weft
