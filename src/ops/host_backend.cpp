#include "ops/host_backend.h"

#include <utility>

#include "core/host_memory.h"

namespace weft {
namespace {

// It copies as late as it may, so that a caller who doesn't wait is wrong on the host too.
class LateCopy : public Awaitable {
 public:
  LateCopy(Tensor from, Tensor to) : from_(std::move(from)), to_(std::move(to)) {}

  void wait() override {
    if (!std::exchange(is_done_, true)) convert_on_host(from_.flat(), to_.flat());
  }

 private:
  Tensor from_, to_;
  bool is_done_ = false;
};

}  // namespace

HostBackend::HostBackend(std::string name, std::string description, DType fastest)
    : info_{.name = std::move(name),
            .description = std::move(description),
            .memory = available_host_memory(),
            .fastest = fastest,
            .uses_host_memory = true} {}

std::unique_ptr<Awaitable> HostBackend::start_copy(const Tensor& from, const Tensor& to,
                                                   Toward /*toward*/) {
  return std::make_unique<LateCopy>(from, to);
}

}  // namespace weft
