#pragma once

#include <chrono>
#include <optional>
#include <span>

#include "comm/socket.h"
#include "serve/bell.h"

namespace weft::serve {

// One client's socket, with buffers. Every read and write has a limit of size and time, whatever
// the parser above it would accept.
class Connection {
 public:
  enum class Trouble : uint8_t { kNone, kTooLarge, kTooSlow, kGone };

  // `closing` rings when the server takes no more requests.
  Connection(Socket socket, const Bell& closing) : socket_(std::move(socket)), closing_(closing) {}

  // Waits for the first byte of the next request, and starts its clock. False if none comes.
  bool await_request();
  // From now on, reading more than so many bytes fails.
  void allow(int64_t bytes) { allowed_ = bytes; }
  // Returns how many bytes it has read. Zero means trouble.
  size_t read(std::span<char> room);

  // These return false once the client has left, or has stopped reading.
  bool write(std::string_view bytes);
  bool flush();
  // Waits until `bell` rings or the time is up. Returns false as soon as the client leaves.
  bool wait_for(const Bell& bell, std::optional<std::chrono::milliseconds> most);

  // Closing a socket with unread bytes resets it, and a client that is still sending would lose the
  // answer. So this drops what comes for a few seconds, until the client closes its end.
  void hang_up();

  bool is_closing() const { return closing_.has_rung(); }
  Trouble trouble() const { return trouble_; }

 private:
  using Clock = std::chrono::steady_clock;

  bool is_ready(short events, Clock::time_point deadline) const;
  bool receive();

  Socket socket_;
  const Bell& closing_;
  std::string received_, unsent_;
  size_t taken_ = 0;  // Of `received_`.
  int64_t allowed_ = 0;
  Clock::time_point deadline_;
  Trouble trouble_ = Trouble::kNone;
};

}  // namespace weft::serve
