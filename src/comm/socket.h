#pragma once

// The little of TCP that the ranks need to find and monitor one another.

#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace weft {

struct Endpoint {
  std::string host;
  int port = 0;

  std::string text() const;
};

// The numeric addresses of a name; none if it isn't known yet.
std::vector<std::string> resolve(const std::string& name);
bool is_loopback(const std::string& address);
std::string host_name();
// This host's address as other hosts know it, or loopback if it has no other.
std::string outward_address();
// The name of the interface that has this numeric address, or "" if none has.
std::string interface_with(const std::string& address);

// Carries lines of text, or listens.
class Socket {
 public:
  static constexpr size_t kLongestLine = 8192;

  // These take numeric addresses, and on failure return a closed socket with errno set.
  static Socket listen(const Endpoint& at);
  static Socket connect(const Endpoint& to);
  Socket accept() const;

  Socket() = default;
  explicit Socket(int descriptor);  // Takes it over.
  Socket(Socket&& other) noexcept { *this = std::move(other); }
  Socket& operator=(Socket&& other) noexcept;
  ~Socket();

  explicit operator bool() const { return descriptor_ >= 0; }
  int descriptor() const { return descriptor_; }
  Endpoint own_end() const;

  // Truncates a line that is too long. A failure shows in a later receive(), or as silence.
  void send(std::string_view line) const;
  // Returns the complete lines received so far, without waiting. Returns nothing once the other end
  // has closed, or has sent too long a line.
  std::optional<std::vector<std::string>> receive();

 private:
  int descriptor_ = -1;
  std::string unfinished_;
};

}  // namespace weft
