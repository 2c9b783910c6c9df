#pragma once

namespace weft {

// A message or a copy that runs beside a device's queue. It keeps its tensors alive until it is
// destroyed.
class Awaitable {
 public:
  Awaitable() = default;
  Awaitable(const Awaitable&) = delete;
  Awaitable& operator=(const Awaitable&) = delete;
  virtual ~Awaitable() = default;

  // Work given to the back end from now on comes after it. The host may or may not wait.
  virtual void wait() = 0;
};

}  // namespace weft
