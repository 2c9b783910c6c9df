#include "backends/sycl/device.h"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <filesystem>

#include "backends/sycl/launcher.h"
#include "core/error.h"
#include "core/host_memory.h"
#include "core/parallel.h"
#include "ops/dispatch.h"
#include "ops/module.h"

namespace weft::sycl_backend {
namespace {

namespace about = sycl::info::device;

template <class Work>
auto guarded(const Work& work) {
  try {
    return work();
  } catch (const sycl::exception& error) {
    fail("SYCL failed: {}", error.what());
  }
}

// The system's OpenCL loader doesn't know of the driver that came with the compiler.
void offer_own_driver() {
  std::error_code absent;
  for (const auto& entry : std::filesystem::directory_iterator("/etc/OpenCL/vendors", absent)) {
    if (entry.path().filename().string().starts_with("intel")) return;
  }
  if (std::filesystem::exists(WEFT_OPENCL_DRIVERS))
    setenv("OCL_ICD_VENDORS", WEFT_OPENCL_DRIVERS, 0);
}

// GPUs first. A GPU that both Level Zero and OpenCL offer is listed once.
std::vector<sycl::device> find_devices() {
  offer_own_driver();
  // The runtime reads these once. All activations are one block, and many GPUs allow no block over
  // 4 GB unless this is set. It also makes Level Zero compile the kernels for such blocks.
  setenv("UR_L0_ENABLE_RELAXED_ALLOCATION_LIMITS", "1", 0);
  setenv("DPCPP_CPU_NUM_CUS", std::to_string(thread_count()).c_str(), 0);
  std::vector<sycl::device> found = guarded([] { return sycl::device::get_devices(); });
  const auto on = [](sycl::backend driver) {
    return [=](const sycl::device& d) { return d.is_gpu() && d.get_backend() == driver; };
  };
  if (std::ranges::any_of(found, on(sycl::backend::ext_oneapi_level_zero))) {
    std::erase_if(found, on(sycl::backend::opencl));
  }
  std::erase_if(found, [](const auto& d) { return !d.has(sycl::aspect::usm_device_allocations); });
  std::ranges::stable_partition(found, &sycl::device::is_gpu);
  if (found.empty()) {
    refuse(
        "SYCL finds no device. Install your GPU's Level Zero driver, or run ./run install-sycl "
        "for a driver that uses the processor.");
  }
  // A processor's kernels are otherwise compiled anew in every process. A GPU's driver has a cache
  // of its own, and the runtime's is known to crash on some GPUs.
  if (!found.front().is_gpu()) setenv("SYCL_CACHE_PERSISTENT", "1", 0);
  return found;
}

const std::vector<sycl::device>& devices() {
  static const auto* const kDevices = new std::vector(find_devices());  // Outlives the runtime.
  return *kDevices;
}

Limits limits_of(const sycl::device& device) {
  const int64_t group =
      std::bit_floor(std::min<size_t>(256, device.get_info<about::max_work_group_size>()));
  const int64_t widest = std::ranges::max(device.get_info<about::sub_group_sizes>());
  const int64_t sub_group = std::min<int64_t>({16, widest, group});
  // A processor runs a work-group's sub-groups in turn, so one alone walks a row fastest.
  return {group, static_cast<int64_t>(device.get_info<about::local_mem_size>()), sub_group,
          device.is_cpu() ? sub_group : group};
}

int64_t free_memory(const sycl::device& device) {
  if (device.has(sycl::aspect::ext_intel_free_memory)) {
    return device.get_info<sycl::ext::intel::info::device::free_memory>();
  }
  const int64_t all = device.get_info<about::global_mem_size>();
  return device.is_cpu() ? std::min(all, available_host_memory()) : all;
}

void rethrow_first(const sycl::exception_list& errors) {
  for (const std::exception_ptr& error : errors) std::rethrow_exception(error);
}

struct EventMark : Backend::Mark {
  explicit EventMark(sycl::event done) : event(std::move(done)) {}

  uint64_t nanoseconds() const {
    return guarded(
        [&] { return event.get_profiling_info<sycl::info::event_profiling::command_end>(); });
  }
  double seconds_since(const Mark& earlier) const override {
    return 1e-9 * static_cast<double>(nanoseconds() -
                                      static_cast<const EventMark&>(earlier).nanoseconds());
  }

  sycl::event event;
};

class QueueCopy : public Awaitable {
 public:
  QueueCopy(Tensor from, Tensor to, sycl::queue& queue, sycl::queue& copies)
      : from_(std::move(from)),
        to_(std::move(to)),
        queue_(queue),
        done_(copies.memcpy(to_.data(), from_.data(), from_.bytes(),
                            queue.ext_oneapi_submit_barrier())) {}
  ~QueueCopy() override {
    if (!is_awaited_) done_.wait();  // The queue may now reuse the memory.
  }

  void wait() override {
    guarded([&] { queue_.ext_oneapi_submit_barrier({done_}); });
    is_awaited_ = true;
  }

 private:
  Tensor from_, to_;
  sycl::queue& queue_;
  sycl::event done_;
  bool is_awaited_ = false;
};

}  // namespace

Device::Device(const sycl::device& device, int index)
    : queue(device, rethrow_first, sycl::property::queue::in_order()),
      limits(limits_of(device)),
      copies_(queue.get_context(), device, rethrow_first),
      info_{fmt::format("sycl:{}", index), device.get_info<about::name>(), free_memory(device),
            device.has(sycl::aspect::ext_intel_matrix) && device.is_gpu() ? DType::kBF16
                                                                          : DType::kF32,
            false} {}

void Device::execute(const ops::Op& op) {
  Device& device = *this;
  const auto overrides = [&](const auto& own) -> decltype(sycl_backend::execute(device, own)) {
    return sycl_backend::execute(device, own);
  };
  guarded([&] { ops::dispatch(op, Launcher{device}, overrides); });
}

bool Device::gemm(const ops::Gemm& gemm) {
  return guarded([&] {
    if (gemm.vendor_only) return multiply_with_onemkl(*this, gemm);
    const bool in_double =
        gemm.in == ops::Number::kF64 || gemm.in == ops::Number::kC64 || gemm.in == ops::Number::kI8;
    if (in_double && !queue.get_device().has(sycl::aspect::fp64)) return false;
    multiply(*this, gemm);
    return true;
  });
}

Memory Device::allocate_uncounted(int64_t bytes) {
  auto* block = sycl::aligned_alloc_device<std::byte>(256, std::max<int64_t>(bytes, 1), queue);
  if (block == nullptr) fail("{} has no room for {} more bytes", info_.name, bytes);
  return owned(block);
}

Memory Device::pin_uncounted(int64_t bytes) {
  auto* block = sycl::aligned_alloc_host<std::byte>(256, std::max<int64_t>(bytes, 1), queue);
  if (block == nullptr) fail("{} can't pin {} more bytes of the host's memory", info_.name, bytes);
  return owned(block);
}

std::unique_ptr<Awaitable> Device::start_copy(const Tensor& from, const Tensor& to,
                                              Toward /*toward*/) {
  return guarded([&] { return std::make_unique<QueueCopy>(from, to, queue, copies_); });
}

Memory Device::owned(std::byte* block) const {
  return {block, [context = queue.get_context(), owner = std::weak_ptr(alive_)](std::byte* freed) {
            if (const auto device = owner.lock()) (*device)->queue.wait();  // It may be in use.
            sycl::free(freed, context);
          }};
}

void Device::copy(const Tensor& from, const Tensor& to) {
  if (from.bytes() > 0)
    guarded([&] { queue.memcpy(to.data(), from.data(), from.bytes()).wait_and_throw(); });
}

void Device::finish() {
  guarded([&] { queue.wait_and_throw(); });
}

// Timing slows a queue, so it begins with the first mark.
std::unique_ptr<Backend::Mark> Device::mark() {
  namespace property = sycl::property::queue;
  return guarded([&] {
    if (!queue.has_property<property::enable_profiling>()) {
      queue.wait_and_throw();
      queue = sycl::queue(queue.get_context(), queue.get_device(), rethrow_first,
                          {property::in_order(), property::enable_profiling()});
    }
    return std::make_unique<EventMark>(queue.single_task([] {}));
  });
}

}  // namespace weft::sycl_backend

const weft::BackendModule* weft_backend_module() {
  using namespace weft::sycl_backend;
  static constexpr weft::BackendModule kModule = {
      [] { return static_cast<int>(devices().size()); },
      [](int index) { return devices()[index].is_gpu(); },
      [](int index) -> std::unique_ptr<weft::Backend> {
        return guarded([&] { return std::make_unique<Device>(devices()[index], index); });
      }};
  return &kModule;
}
