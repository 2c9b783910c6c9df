#include "serve/connection.h"

#include <poll.h>
#include <sys/socket.h>

#include <algorithm>

#include "serve/limits.h"

namespace weft::serve {
namespace {

using std::chrono::milliseconds;

constexpr size_t kBufferBytes = 16 * kKiB;
constexpr std::chrono::seconds kLinger{5};

}  // namespace

bool Connection::await_request() {
  deadline_ = Clock::now() + kReadTimeout;
  if (taken_ < received_.size()) return true;
  pollfd watched[] = {{socket_.descriptor(), POLLIN}, {closing_.descriptor(), POLLIN}};
  poll(watched, 2, milliseconds(kIdleTimeout).count());
  deadline_ = Clock::now() + kReadTimeout;
  return watched[0].revents != 0 && receive();
}

size_t Connection::read(std::span<char> room) {
  if (allowed_ == 0) trouble_ = Trouble::kTooLarge;
  if (trouble_ != Trouble::kNone) return 0;
  // A client may be waiting for "100 Continue".
  if (taken_ == received_.size() && !(flush() && receive())) return 0;
  const size_t count = received_.copy(room.data(), std::min<size_t>(room.size(), allowed_), taken_);
  taken_ += count;
  allowed_ -= count;
  return count;
}

bool Connection::write(std::string_view bytes) {
  if (trouble_ == Trouble::kGone) return false;
  unsent_ += bytes;
  return unsent_.size() < kBufferBytes || flush();
}

bool Connection::flush() {
  for (std::string_view rest = unsent_; !rest.empty() && trouble_ != Trouble::kGone;) {
    const ssize_t sent =
        send(socket_.descriptor(), rest.data(), rest.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent >= 0) {
      rest.remove_prefix(sent);
    } else if (errno != EAGAIN || !is_ready(POLLOUT, Clock::now() + kWriteTimeout)) {
      trouble_ = Trouble::kGone;
    }
  }
  unsent_.clear();
  if (unsent_.capacity() > 2 * kBufferBytes) unsent_.shrink_to_fit();
  return trouble_ != Trouble::kGone;
}

bool Connection::wait_for(const Bell& bell, std::optional<milliseconds> most) {
  pollfd watched[] = {{socket_.descriptor(), POLLRDHUP}, {bell.descriptor(), POLLIN}};
  poll(watched, 2, most ? most->count() : -1);
  if (watched[0].revents != 0) trouble_ = Trouble::kGone;
  if (watched[1].revents != 0) bell.clear();
  return trouble_ != Trouble::kGone;
}

void Connection::hang_up() {
  if (!flush()) return;
  shutdown(socket_.descriptor(), SHUT_WR);
  deadline_ = Clock::now() + kLinger;
  while (receive()) {
  }
}

bool Connection::is_ready(short events, Clock::time_point deadline) const {
  const int64_t left = std::chrono::ceil<milliseconds>(deadline - Clock::now()).count();
  pollfd watched{socket_.descriptor(), events};
  return left > 0 && poll(&watched, 1, left) > 0;
}

bool Connection::receive() {
  if (!is_ready(POLLIN, deadline_)) {
    trouble_ = Trouble::kTooSlow;
    return false;
  }
  received_.resize(kBufferBytes);
  const ssize_t count = recv(socket_.descriptor(), received_.data(), kBufferBytes, MSG_DONTWAIT);
  received_.resize(std::max<ssize_t>(count, 0));
  taken_ = 0;
  if (count <= 0) trouble_ = Trouble::kGone;
  return count > 0;
}

}  // namespace weft::serve
