#include "backends/cuda/runtime.h"

#include "core/error.h"

namespace weft::cuda {

void check(cudaError_t status, std::string_view doing) {
  if (status != cudaSuccess) fail("CUDA failed while {}: {}.", doing, cudaGetErrorString(status));
}

void require_at_most(int64_t size, int64_t limit, std::string_view what) {
  if (size > limit) refuse("{} is {}, and cuda takes up to {}.", what, size, limit);
}

Stream make_stream() {
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "making a stream");
  return Stream(stream);
}

Event::Event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreate(&event), "making an event");
  event_.reset(event);
}

void Event::record(cudaStream_t stream) {
  check(cudaEventRecord(event_.get(), stream), "recording an event");
}

bool Event::has_passed() const { return cudaEventQuery(event_.get()) == cudaSuccess; }

void Event::wait() const { check(cudaEventSynchronize(event_.get()), "computing"); }

void Event::hold_back(cudaStream_t stream) const noexcept {
  cudaStreamWaitEvent(stream, event_.get());
}

double Event::seconds_since(const Event& earlier) const {
  wait();
  float milliseconds = 0;
  check(cudaEventElapsedTime(&milliseconds, earlier.event_.get(), event_.get()), "timing");
  return milliseconds / 1e3;
}

}  // namespace weft::cuda
