#include "backends/cuda/device.h"

#include <nvtx3/nvToolsExt.h>

#include <algorithm>
#include <exception>
#include <optional>
#include <utility>

#include "backends/cuda/blas.h"
#include "backends/cuda/fast_paths.h"
#include "backends/cuda/fused_attention.h"
#include "backends/cuda/gemm_batch.h"
#include "core/error.h"
#include "core/units.h"
#include "ops/module.h"

namespace weft::cuda {
namespace {

constexpr int64_t kStageBytes = 32 * kMiB;
// For the libraries' code, which is loaded on first use.
constexpr int64_t kReservedBytes = 512 * kMiB;

int count_devices() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status != cudaSuccess || count == 0) {
    refuse("there is no CUDA device: {}. nvidia-smi should list a GPU, with a driver for CUDA {}.",
           cudaGetErrorString(status), CUDART_VERSION / 1000);
  }
  return count;
}

cudaDeviceProp properties_of(int index) {
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, index), "asking about the device");
  return properties;
}

bool is_supported(int index) { return properties_of(index).major >= 8; }

// Makes the device current, before any member that needs that.
int select_device(int index) {
  if (!is_supported(index)) {
    refuse("cuda:{} is a {}, and weft needs sm_80 (Ampere) or later. Use --device cpu.", index,
           properties_of(index).name);
  }
  check(cudaSetDevice(index), "opening the device");
  return index;
}

// A large copy takes all cores, since one alone is slower than the bus. A step's small ones must
// not wait for other threads, which a busy server may not run for milliseconds.
void copy_on_host(const std::byte* from, std::byte* to, int64_t bytes) {
  if (bytes <= 2 * kMiB) return static_cast<void>(std::copy_n(from, bytes, to));
  constexpr DType kByte = DType::kE4M3;
  convert_on_host(Tensor::borrow(from, kByte, 1, bytes), Tensor::borrow(to, kByte, 1, bytes));
}

std::span<const std::byte> extent_of(const Tensor& tensor) {
  const int64_t count = tensor.size() > 0 ? (tensor.rows - 1) * tensor.stride + tensor.cols : 0;
  return {tensor.memory.get(), static_cast<size_t>(count * size_of(tensor.dtype))};
}

struct EventMark : Backend::Mark {
  double seconds_since(const Mark& earlier) const override {
    return event.seconds_since(static_cast<const EventMark&>(earlier).event);
  }
  Event event;
};

class StreamCopy : public Awaitable {
 public:
  StreamCopy(Tensor from, Tensor to, cudaStream_t queue, cudaStream_t copies)
      : from_(std::move(from)), to_(std::move(to)), queue_(queue) {
    Event ready;
    ready.record(queue);
    ready.hold_back(copies);
    check(cudaMemcpyAsync(to_.data(), from_.data(), from_.bytes(), cudaMemcpyDefault, copies),
          "offloading");
    done_.record(copies);
  }
  ~StreamCopy() override { StreamCopy::wait(); }  // The queue may now reuse the memory.

  void wait() override {
    if (!std::exchange(is_awaited_, true)) done_.hold_back(queue_);
  }

 private:
  Tensor from_, to_;
  cudaStream_t queue_;
  Event done_;
  bool is_awaited_ = false;
};

}  // namespace

Device::Device(int index) : index_(select_device(index)) {
  const cudaDeviceProp properties = properties_of(index);
  generation_ = generation_of(properties);
  multiprocessors_ = properties.multiProcessorCount;
  has_sm90_launches_ = std::min(generation_.sm, compiled_sm()) >= 90;
  stream_ = make_stream();
  copy_streams_ = {make_stream(), make_stream()};
  for (Stage& stage : stages_) {
    void* memory = nullptr;
    check(cudaMallocHost(&memory, kStageBytes), "pinning memory");
    stage.memory.reset(memory);
  }
  counters_ = Device::allocate_uncounted(kCounters * sizeof(unsigned));
  check(cudaMemsetAsync(counters(), 0, kCounters * sizeof(unsigned), stream()), "clearing memory");
  size_t free = 0;
  size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "asking about memory");
  info_ = {fmt::format("cuda:{}", index),
           properties.name,
           std::max<int64_t>(static_cast<int64_t>(free) - kReservedBytes, 0),
           DType::kBF16,
           generation_.has_fp8(),
           generation_.is_hopper()};
  info_.replays = true;
  info_.repeats = false;
  blas_ = std::make_unique<Blas>(*this);
  fast_paths_ = std::make_unique<FastPaths>(*this);
  fused_attention_ = std::make_unique<FusedAttention>(*this);
}

Device::~Device() { cudaSetDevice(index_); }

void Device::make_current() const { check(cudaSetDevice(index_), "choosing the device"); }

void Device::execute(const ops::Op& op) {
  make_current();
  if (capturing_) {
    ops::Op copy = op;
    for (const ops::Argument& argument : ops::signature_of(copy).arguments) {
      if (argument.access != ops::Access::kRead && *argument.tensor)
        captured_writes_.push_back(extent_of(*argument.tensor));
    }
  }
  dispatch(*this, op);
  if (const cudaError_t status = cudaGetLastError(); status != cudaSuccess) {
    ops::Op copy = op;
    check(status, fmt::format("starting {}", ops::signature_of(copy).name));
  }
}

bool Device::is_settled(const Tensor& tensor) const {
  const std::span<const std::byte> own = extent_of(tensor);
  return capturing_ && std::ranges::none_of(captured_writes_, [&](const auto& written) {
           return written.data() < own.data() + own.size() &&
                  own.data() < written.data() + written.size();
         });
}

bool Device::gemm(const ops::Gemm& gemm) {
  make_current();
  if (!gemm_batch_) gemm_batch_ = std::make_unique<GemmBatch>(*this);
  return gemm_batch_->multiply(gemm);
}

Memory Device::allocate_uncounted(int64_t bytes) {
  make_current();
  void* data = nullptr;
  if (const cudaError_t status = cudaMalloc(&data, std::max<int64_t>(bytes, 1));
      status != cudaSuccess) {
    check(status, fmt::format("allocating {} on {}, which another process may be using",
                              format_bytes(bytes), info_.name));
  }
  return {static_cast<std::byte*>(data), [](std::byte* block) { cudaFree(block); }};
}

Memory Device::pin_uncounted(int64_t bytes) {
  make_current();
  void* data = nullptr;
  check(cudaHostAlloc(&data, std::max<int64_t>(bytes, 1), cudaHostAllocMapped),
        fmt::format("pinning {} of the host's memory for --offload", format_bytes(bytes)));
  return {static_cast<std::byte*>(data), [](std::byte* block) { cudaFreeHost(block); }};
}

std::unique_ptr<Awaitable> Device::start_copy(const Tensor& from, const Tensor& to, Toward toward) {
  make_current();
  return std::make_unique<StreamCopy>(from, to, stream(),
                                      copy_streams_[static_cast<int>(toward)].get());
}

std::byte* Device::grown(Scratch& scratch, int64_t bytes) {
  if (bytes > scratch.bytes) {
    scratch = {};  // cudaFree waits for the work that uses it.
    ++scratch_moves_;
    scratch = {allocate(bytes), bytes};
  }
  return scratch.memory.get();
}

void Device::next_stage() {
  stages_[0].emptied.record(stream());
  std::swap(stages_[0], stages_[1]);
  stages_[0].emptied.wait();
  staged_ = 0;
}

void Device::upload(const Tensor& host, const Tensor& device) {
  make_current();
  for (int64_t done = 0; done < host.bytes(); done += kStageBytes) {
    const int64_t bytes = std::min(kStageBytes, host.bytes() - done);
    if (staged_ + bytes > kStageBytes) next_stage();
    std::byte* stage = static_cast<std::byte*>(stages_[0].memory.get()) + staged_;
    staged_ += round_up(bytes, 256);
    copy_on_host(host.memory.get() + done, stage, bytes);
    check(cudaMemcpyAsync(device.memory.get() + done, stage, bytes, cudaMemcpyDefault, stream()),
          "uploading");
  }
}

void Device::download(const Tensor& device, const Tensor& host) {
  make_current();
  auto* stage = static_cast<std::byte*>(stages_[1].memory.get());  // The stream empties it first.
  for (int64_t done = 0; done < host.bytes(); done += kStageBytes) {
    const int64_t bytes = std::min(kStageBytes, host.bytes() - done);
    check(cudaMemcpyAsync(stage, device.memory.get() + done, bytes, cudaMemcpyDefault, stream()),
          "downloading");
    finish();
    copy_on_host(stage, host.memory.get() + done, bytes);
  }
}

void Device::finish() {
  make_current();
  check(cudaStreamSynchronize(stream()), "computing");
}

std::unique_ptr<Backend::Mark> Device::mark() {
  make_current();
  auto result = std::make_unique<EventMark>();
  result->event.record(stream());
  return result;
}

Device::Graph Device::capture(const std::function<void()>& work) {
  finish();
  blas_->end_finished_trials();
  check(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeThreadLocal), "capturing a graph");
  capturing_ = true;
  captured_writes_.clear();
  std::exception_ptr failure;
  try {
    work();
  } catch (...) {
    failure = std::current_exception();
  }
  capturing_ = false;
  cudaGraph_t captured = nullptr;
  const cudaError_t status = cudaStreamEndCapture(stream(), &captured);
  const Owned<cudaGraph_t, cudaGraphDestroy> owner(captured);
  cudaGetLastError();  // Or the next operation would be blamed for it.
  if (failure) std::rethrow_exception(failure);
  check(status, "capturing a graph");
  cudaGraphExec_t executable = nullptr;
  check(cudaGraphInstantiateWithFlags(&executable, captured, 0), "preparing a graph");
  return Graph(executable);
}

// The first call runs as it is, so that plans are made and the workspace grows; the second is
// captured in a graph. That holds the workspace's address, so it is captured again if other work
// has made the workspace grow.
std::function<void()> Device::repeatable(std::function<void()> work) {
  struct Record {
    std::optional<int64_t> workspace_bytes;  // Enough for the work, once it has run.
    Graph graph;
    int64_t scratch_moves = 0;
  };
  return [this, record = std::make_shared<Record>(), run = std::move(work)] {
    make_current();
    if (!record->workspace_bytes || workspace_.bytes < *record->workspace_bytes) {
      run();
      record->workspace_bytes = workspace_.bytes;
      return;
    }
    if (!record->graph || record->scratch_moves != scratch_moves_) {
      record->graph = capture(run);
      record->scratch_moves = scratch_moves_;
    }
    check(cudaGraphLaunch(record->graph.get(), stream()), "starting a graph");
  };
}

void Device::enter(std::string_view name) { nvtxRangePushA(std::string(name).c_str()); }

void Device::leave() { nvtxRangePop(); }

}  // namespace weft::cuda

const weft::BackendModule* weft_backend_module() {
  using namespace weft;
  static constexpr BackendModule kModule = {
      cuda::count_devices, cuda::is_supported,
      [](int index) -> std::unique_ptr<Backend> { return std::make_unique<cuda::Device>(index); }};
  return &kModule;
}
