#include "comm/socket.h"

#include <fmt/core.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/tcp.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <memory>

namespace weft {
namespace {

constexpr timeval kLongestBlock = {.tv_sec = 2};  // The timeout of a connect or a send.

using Addresses = std::unique_ptr<addrinfo, decltype(&freeaddrinfo)>;

Addresses look_up(const Endpoint& endpoint, int flags) {
  const addrinfo hints{.ai_flags = flags, .ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  getaddrinfo(endpoint.host.c_str(), std::to_string(endpoint.port).c_str(), &hints, &found);
  return {found, freeaddrinfo};
}

Endpoint endpoint_of(const sockaddr* address) {
  char host[NI_MAXHOST] = "";
  char port[NI_MAXSERV] = "0";
  getnameinfo(address, address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6),
              host, sizeof host, port, sizeof port, NI_NUMERICHOST | NI_NUMERICSERV);
  return {host, std::stoi(port)};
}

struct Interface {
  std::string name, address;
};

std::vector<Interface> running_interfaces() {
  ifaddrs* first = nullptr;
  getifaddrs(&first);
  const std::unique_ptr<ifaddrs, decltype(&freeifaddrs)> owner(first, freeifaddrs);
  std::vector<Interface> found;
  for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
    const int family = entry->ifa_addr != nullptr ? entry->ifa_addr->sa_family : AF_UNSPEC;
    if ((entry->ifa_flags & IFF_RUNNING) != 0 && (family == AF_INET || family == AF_INET6))
      found.push_back({entry->ifa_name, endpoint_of(entry->ifa_addr).host});
  }
  return found;
}

int open_for(const Addresses& address) {
  return address ? socket(address->ai_family, SOCK_STREAM | SOCK_CLOEXEC, 0) : -1;
}

}  // namespace

std::string Endpoint::text() const { return fmt::format("{} port {}", host, port); }

std::vector<std::string> resolve(const std::string& name) {
  std::vector<std::string> addresses;
  const Addresses found = look_up({name}, 0);
  for (const addrinfo* entry = found.get(); entry != nullptr; entry = entry->ai_next) {
    addresses.push_back(endpoint_of(entry->ai_addr).host);
  }
  return addresses;
}

bool is_loopback(const std::string& address) {
  return address.starts_with("127.") || address == "::1";
}

std::string host_name() {
  char name[256] = "";
  gethostname(name, sizeof name - 1);
  return name;
}

std::string outward_address() {
  for (const std::string& address : resolve(host_name())) {
    if (!is_loopback(address) && !address.starts_with("fe80:")) return address;
  }
  for (const Interface& each : running_interfaces()) {
    if (!is_loopback(each.address) && each.address.find(':') == std::string::npos)
      return each.address;
  }
  return "127.0.0.1";
}

std::string interface_with(const std::string& address) {
  for (const Interface& each : running_interfaces()) {
    if (each.address == address) return each.name;
  }
  return "";
}

Socket::Socket(int descriptor) : descriptor_(descriptor) {
  if (descriptor < 0) return;
  const int on = 1;
  setsockopt(descriptor, SOL_SOCKET, SO_REUSEADDR, &on, sizeof on);
  setsockopt(descriptor, IPPROTO_TCP, TCP_NODELAY, &on, sizeof on);
  setsockopt(descriptor, SOL_SOCKET, SO_SNDTIMEO, &kLongestBlock, sizeof kLongestBlock);
  setsockopt(descriptor, SOL_SOCKET, SO_RCVTIMEO, &kLongestBlock, sizeof kLongestBlock);
}

Socket Socket::listen(const Endpoint& at) {
  const Addresses address = look_up(at, AI_NUMERICHOST);
  Socket made(open_for(address));
  const bool listening = made &&
                         bind(made.descriptor_, address->ai_addr, address->ai_addrlen) == 0 &&
                         ::listen(made.descriptor_, SOMAXCONN) == 0;
  return listening ? std::move(made) : Socket();
}

Socket Socket::connect(const Endpoint& to) {
  const Addresses address = look_up(to, AI_NUMERICHOST);
  Socket made(open_for(address));
  if (!made || ::connect(made.descriptor_, address->ai_addr, address->ai_addrlen) != 0) {
    if (errno == EINPROGRESS) errno = ETIMEDOUT;
    return {};
  }
  // TCP lets a socket connect to itself, if it is assigned the very port that nobody listens on
  // yet.
  if (made.own_end().text() != to.text()) return made;
  errno = ECONNREFUSED;
  return {};
}

Socket Socket::accept() const {
  return Socket(accept4(descriptor_, nullptr, nullptr, SOCK_CLOEXEC));
}

Socket& Socket::operator=(Socket&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  std::swap(unfinished_, other.unfinished_);
  return *this;
}

Socket::~Socket() {
  if (descriptor_ >= 0) close(descriptor_);
}

Endpoint Socket::own_end() const {
  sockaddr_storage address{};
  socklen_t size = sizeof address;
  getsockname(descriptor_, reinterpret_cast<sockaddr*>(&address), &size);
  return endpoint_of(reinterpret_cast<sockaddr*>(&address));
}

void Socket::send(std::string_view line) const {
  std::string text(line.substr(0, kLongestLine));
  std::ranges::replace(text, '\n', ' ');
  text += '\n';
  for (std::string_view rest = text; !rest.empty();) {
    const ssize_t sent = ::send(descriptor_, rest.data(), rest.size(), MSG_NOSIGNAL);
    if (sent < 0 && errno != EINTR) return;
    rest.remove_prefix(std::max<ssize_t>(sent, 0));
  }
}

std::optional<std::vector<std::string>> Socket::receive() {
  char buffer[kLongestLine];
  const ssize_t count = recv(descriptor_, buffer, sizeof buffer, MSG_DONTWAIT);
  if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) return {};
  std::vector<std::string> lines;
  for (ssize_t i = 0; i < count; ++i) {
    if (buffer[i] == '\n') {
      lines.push_back(std::exchange(unfinished_, {}));
    } else if (unfinished_ += buffer[i]; unfinished_.size() > kLongestLine) {
      return {};
    }
  }
  return lines;
}

}  // namespace weft
