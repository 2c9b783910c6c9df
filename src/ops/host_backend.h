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

 private:
  DeviceInfo info_;
};

// What the kernel could give this process without swapping, within its control group's limit.
int64_t available_host_memory();

}  // namespace weft
