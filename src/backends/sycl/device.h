#pragma once

#include <sycl/sycl.hpp>

#include "ops/backend.h"
#include "ops/gemm.h"

// Not `sycl`, which would hide the standard's namespace.
namespace weft::sycl_backend {

// What kernels are sized from.
struct Limits {
  int64_t group_size;   // The work-items that kernels put in a work-group, a power of two.
  int64_t local_bytes;  // The local memory that a work-group may have.
  int64_t sub_group;    // The width to expect of a sub-group. Kernels are right with any.
  int64_t team_size;    // The work-items that share one long row.
};

class Device : public Backend {
 public:
  Device(const sycl::device& device, int index);
  ~Device() override { queue.wait(); }

  const DeviceInfo& info() const override { return info_; }
  void execute(const ops::Op& op) override;
  bool gemm(const ops::Gemm& gemm) override;
  Memory allocate_uncounted(int64_t bytes) override;
  void upload(const Tensor& host, const Tensor& device) override { copy(host, device); }
  void download(const Tensor& device, const Tensor& host) override { copy(device, host); }
  Memory pin_uncounted(int64_t bytes) override;
  std::unique_ptr<Awaitable> start_copy(const Tensor& from, const Tensor& to,
                                        Toward toward) override;
  void finish() override;
  void* native_queue() override { return &queue; }
  std::unique_ptr<Mark> mark() override;

  // Floats that last until the next request of the same kind. Column sums have their own, since
  // other operations call them.
  enum Workspace : uint8_t { kScratch, kPartialSums };
  float* workspace(int64_t count, Workspace kind = kScratch) {
    Tensor& held = workspaces_[kind];
    if (held.cols < count) held = allocate(DType::kF32, 1, count);
    return held.data<float>();
  }

  sycl::queue queue;
  const Limits limits;

 private:
  void copy(const Tensor& from, const Tensor& to);
  Memory owned(std::byte* block) const;

  sycl::queue copies_;  // Out of order.
  DeviceInfo info_;
  Tensor workspaces_[2];
  std::shared_ptr<Device*> alive_ = std::make_shared<Device*>(this);  // Memory may outlast it.
};

#ifdef WEFT_ONEMKL
constexpr bool kHasOneMkl = true;
#else
constexpr bool kHasOneMkl = false;
#endif

// False if oneMKL is absent, or lacks the case.
bool multiply_with_onemkl(Device& device, const ops::Gemm& gemm);
void multiply(Device& device, const ops::Gemm& gemm);

// The rest run their portable kernels. See ops/dispatch.h.
void execute(Device& device, const ops::Matmul& op);
void execute(Device& device, const ops::Attention& op);
void execute(Device& device, const ops::AttentionBackward& op);
void execute(Device& device, const ops::PagedAttention& op);

}  // namespace weft::sycl_backend
