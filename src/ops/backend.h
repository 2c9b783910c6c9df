#pragma once

#include <functional>
#include <memory>
#include <string>

#include "core/awaitable.h"
#include "ops/device_kind.h"
#include "ops/op.h"

namespace weft {
namespace ops {
struct Gemm;
}

struct DeviceInfo {
  std::string name;         // As --device takes it: "cuda:0".
  std::string description;  // "NVIDIA H100 80GB HBM3"
  int64_t memory = 0;       // The bytes that were free when it was opened.
  DType fastest = DType::kF32;
  bool has_fp8 = true;
  bool fuses = false;               // Has one kernel for the whole of a FusedMatmul in bf16.
  bool uses_host_memory = false;    // So the host can address its tensors.
  bool replays = false;             // Backend::repeatable() makes work faster.
  bool repeats = true;              // The same operations on the same values give the same bytes.
  int64_t host_memory = INT64_MAX;  // This rank's share of the host's free bytes, if that is known.

  DeviceKind kind() const { return kind_of_device(name); }
};

// A device with one queue. Work runs in the order in which it was given, perhaps after the call
// has returned, so memory may be reused as soon as its last operation has been given.
class Backend {
 public:
  Backend() = default;
  Backend(const Backend&) = delete;
  Backend& operator=(const Backend&) = delete;
  virtual ~Backend() = default;

  virtual const DeviceInfo& info() const = 0;

  // False for `dry`, whose downloads mean nothing.
  virtual bool holds_data() const { return true; }

  // From now on DeviceInfo::repeats holds, whatever that costs.
  virtual void make_deterministic() {}

  // Checks the arguments, and queues the operation.
  void run(ops::Op op);
  virtual void execute(const ops::Op& op) = 0;
  // Queues a batch of matmuls for weft/gemm.h. False if this back end has no way to compute it.
  virtual bool gemm(const ops::Gemm& /*gemm*/) { return false; }

  // Uninitialised, aligned to 64 bytes or more, and counted in peak_bytes().
  Memory allocate(int64_t bytes);
  Tensor allocate(DType dtype, int64_t rows, int64_t cols);
  Tensor zeros(DType dtype, int64_t rows, int64_t cols);
  virtual Memory allocate_uncounted(int64_t bytes) = 0;
  // The most that was allocated at once, the back end's own workspace included.
  virtual int64_t peak_bytes() const { return usage_->peak; }
  void forget_peak() { usage_->peak = usage_->live; }

  // Pinned memory is the host's, and is counted in peak_pinned_bytes(). It may stand wherever the
  // device's does, and an operation then reaches it over the bus.
  Tensor allocate_pinned(DType dtype, int64_t rows, int64_t cols);
  virtual Memory pin_uncounted(int64_t bytes) { return allocate_host(bytes); }
  int64_t peak_pinned_bytes() const { return pinned_usage_->peak; }

  // Copies between pinned memory and the device's. The copy comes after all work given so far, and
  // overlaps what follows. Nothing may touch `to`, or change `from`, until it has been waited for.
  enum class Toward : uint8_t { kDevice, kHost };
  [[nodiscard]] virtual std::unique_ptr<Awaitable> start_copy(const Tensor& from, const Tensor& to,
                                                              Toward toward) = 0;

  // Between contiguous tensors of one type and size. `host` may be reused when upload returns;
  // download waits for the queue.
  virtual void upload(const Tensor& host, const Tensor& device) = 0;
  virtual void download(const Tensor& device, const Tensor& host) = 0;
  Tensor to_device(const Tensor& host);
  Tensor to_host(const Tensor& device);

  // Waits for the queue.
  virtual void finish() {}

  // The vendor's own handle, such as a cudaStream_t, for ordering communication with the queue.
  virtual void* native_queue() { return nullptr; }

  // A point in the queue. Asking for the seconds since an earlier mark waits for this one.
  class Mark {
   public:
    virtual ~Mark() = default;
    virtual double seconds_since(const Mark& earlier) const = 0;
  };
  virtual std::unique_ptr<Mark> mark();  // By default, the host's clock after finish().

  // Returns a function that does what `work` does. `work` gives the same operations on the same
  // memory each time, and no transfers, so a back end may record them and replay the record.
  virtual std::function<void()> repeatable(std::function<void()> work) { return work; }

  // Names the operations that follow, for dumps and profiles. Use Scope.
  virtual void enter(std::string_view /*name*/) {}
  virtual void leave() {}

 private:
  struct Usage {
    int64_t live = 0;
    int64_t peak = 0;
  };
  static Memory counted(const Memory& block, int64_t bytes, const std::shared_ptr<Usage>& usage);

  std::shared_ptr<Usage> usage_ = std::make_shared<Usage>();
  std::shared_ptr<Usage> pinned_usage_ = std::make_shared<Usage>();
};

class Scope {
 public:
  Scope(Backend& backend, std::string_view name) : backend_(backend) { backend.enter(name); }
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;
  ~Scope() { backend_.leave(); }

 private:
  Backend& backend_;
};

}  // namespace weft
