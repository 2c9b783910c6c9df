#pragma once

#include <cuda_runtime_api.h>

#include <memory>
#include <string_view>
#include <type_traits>

namespace weft::cuda {

void check(cudaError_t status, std::string_view doing);
// Refuses a size past what a kernel can take. nvcc can't compile fmt 9, so .cu files call this.
void require_at_most(int64_t size, int64_t limit, std::string_view what);

// Owns a handle of one of CUDA's libraries.
template <class Handle, auto kDestroy>
using Owned = std::unique_ptr<std::remove_pointer_t<Handle>,
                              std::integral_constant<decltype(kDestroy), kDestroy>>;

using Stream = Owned<cudaStream_t, cudaStreamDestroy>;
Stream make_stream();

class Event {
 public:
  Event();
  void record(cudaStream_t stream);
  bool has_passed() const;
  void wait() const;
  // Work given to `stream` from now on comes after the event. It can fail only on a broken device,
  // which the next call reports.
  void hold_back(cudaStream_t stream) const noexcept;
  double seconds_since(const Event& earlier) const;  // Waits for this one.

 private:
  Owned<cudaEvent_t, cudaEventDestroy> event_;
};

}  // namespace weft::cuda
