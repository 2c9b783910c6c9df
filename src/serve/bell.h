#pragma once

#include <poll.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>

#include "core/error.h"

namespace weft::serve {

// Wakes a thread that waits in poll(), so that it can wait for a socket and for another thread at
// once. It stays readable until it is cleared.
class Bell {
 public:
  Bell() : descriptor_(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK)) {
    if (descriptor_ < 0) fail("cannot make an eventfd: {}.", std::strerror(errno));
  }
  Bell(const Bell&) = delete;
  Bell& operator=(const Bell&) = delete;
  ~Bell() { close(descriptor_); }

  int descriptor() const { return descriptor_; }
  void ring() const { eventfd_write(descriptor_, 1); }
  bool has_rung() const {
    pollfd watched{descriptor_, POLLIN};
    return poll(&watched, 1, /*timeout=*/0) > 0;
  }
  void clear() const {
    eventfd_t rings = 0;
    eventfd_read(descriptor_, &rings);
  }

 private:
  int descriptor_;
};

}  // namespace weft::serve
