#include "serve/access.h"

#include <arpa/inet.h>
#include <openssl/crypto.h>
#include <openssl/sha.h>

#include <algorithm>
#include <array>

#include "data/shape.h"

namespace weft::serve {
namespace {

// Comparing digests takes the same time wherever two keys differ, and whatever their lengths.
bool is_same_secret(std::string_view a, std::string_view b) {
  const auto digest = [](std::string_view text) {
    std::array<unsigned char, SHA256_DIGEST_LENGTH> bytes{};
    SHA256(reinterpret_cast<const unsigned char*>(text.data()), text.size(), bytes.data());
    return bytes;
  };
  return CRYPTO_memcmp(digest(a).data(), digest(b).data(), SHA256_DIGEST_LENGTH) == 0;
}

// Whether a Host header names this machine in a way that no other site's DNS can change.
bool names_this_machine(const std::string& header, const std::string& own_name) {
  const size_t colon = header.rfind(':');
  const std::string name = folded(header.ends_with(']') ? header : header.substr(0, colon));
  in_addr address{};
  if (inet_pton(AF_INET, name.c_str(), &address) == 1) return is_loopback(name);
  return name == "localhost" || name == "[::1]" || name == folded(own_name);
}

}  // namespace

Socket Access::listen() const {
  // Some versions of cpp-httplib decode % in headers.
  if (!std::ranges::all_of(key, [](char c) { return c > ' ' && c <= '~' && c != '%'; }))
    refuse("WEFT_API_KEY should be printable ASCII, without spaces or %.");
  for (const std::string& origin : origins) {
    if (origin.find("://") == std::string::npos || origin.ends_with('/'))
      refuse("--allow-origin {}: write it as a browser does, as in http://localhost:3000.", origin);
  }
  std::vector<std::string> addresses = resolve(host);
  if (addresses.empty()) refuse("--host {}: that is no address, and no known name.", host);
  // A name such as localhost has both kinds of address, and more clients try IPv4.
  std::ranges::stable_partition(
      addresses, [](const std::string& text) { return text.find(':') == std::string::npos; });
  const Endpoint endpoint{addresses.front(), static_cast<int>(port)};
  if (key.empty() && !is_loopback(endpoint.host))
    refuse("--host {}: other machines could reach the server. Set a key in WEFT_API_KEY.", host);
  Socket socket = Socket::listen(endpoint);
  if (!socket) {
    const std::string reason = std::strerror(errno);
    refuse("cannot listen on {}: {}. Choose another --host or --port.", endpoint.text(), reason);
  }
  return socket;
}

void Access::check_site(const HttpRequest& request) const {
  // A site can point its own name at 127.0.0.1, and its pages then count as the server's own.
  const auto named = request.header("host");
  if (key.empty() && named && !names_this_machine(*named, host)) {
    throw ApiError(403,
                   "the Host header doesn't name this machine. Call it as localhost, or set "
                   "WEFT_API_KEY for the server.");
  }
  // Images, scripts and links have no Origin, but browsers say where those come from too.
  const auto origin = request.header("origin");
  const bool is_allowed = origin
                              ? std::ranges::count(origins, *origin) > 0
                              : !request.header("sec-fetch-site").value_or("").ends_with("-site");
  if (!is_allowed)
    throw ApiError(403, "this request is from a web page, whose site isn't in --allow-origin.");
}

void Access::check_key(const HttpRequest& request) const {
  if (key.empty()) return;
  constexpr std::string_view kScheme = "bearer";
  const std::string given = request.header("authorization").value_or("");
  const size_t space = given.find(' ');
  if (folded(given.substr(0, space)) == kScheme && is_same_secret(given.substr(space + 1), key))
    return;
  throw ApiError(401, "the API key is missing or wrong. Send it as Authorization: Bearer KEY.", "",
                 "invalid_api_key");
}

void Access::share_with_site(const HttpRequest& request, HttpResponse& response) const {
  const auto origin = request.header("origin");
  if (!origin || std::ranges::count(origins, *origin) == 0) return;
  response.headers["Access-Control-Allow-Origin"] = *origin;
  response.headers["Vary"] = "Origin";
  if (const auto wanted = request.header("access-control-request-headers"))
    response.headers["Access-Control-Allow-Headers"] = *wanted;
}

}  // namespace weft::serve
