// cpp-httplib's own sockets are not used. In the versions that distributions have, they put no
// limit on headers or chunked bodies, take a fixed pool of threads, and don't notice a client that
// has left. So the library is given a Connection, one request at a time.

#include "serve/http.h"

#include <httplib.h>

#include <charconv>

#include "data/shape.h"
#include "serve/limits.h"

namespace weft::serve {
namespace {

using Trouble = Connection::Trouble;

// Which of these methods are virtual depends on the library's version.
// NOLINTBEGIN(modernize-use-override)
#pragma GCC diagnostic push
#ifdef __clang__
#pragma clang diagnostic ignored "-Winconsistent-missing-override"
#endif
class ConnectionStream : public httplib::Stream {
 public:
  explicit ConnectionStream(Connection& connection) : connection_(connection) {}

  ssize_t read(char* bytes, size_t size) {
    const size_t count = connection_.read({bytes, size});
    return count > 0 ? static_cast<ssize_t>(count) : -1;
  }
  ssize_t write(const char* bytes, size_t size) {
    return connection_.write({bytes, size}) ? static_cast<ssize_t>(size) : -1;
  }

  bool is_readable() const { return true; }
  bool is_writable() const { return true; }
  bool wait_readable() const { return true; }
  bool wait_writable() const { return true; }
  void get_remote_ip_and_port(std::string& /*ip*/, int& /*port*/) const {}
  void get_local_ip_and_port(std::string& /*ip*/, int& /*port*/) const {}
  socket_t socket() const { return INVALID_SOCKET; }
  time_t duration() const { return 0; }

 private:
  Connection& connection_;
};
#pragma GCC diagnostic pop
// NOLINTEND(modernize-use-override)

ApiError body_too_large() {
  return {413, fmt::format("the request's body is larger than {}.", format_bytes(kMostBodyBytes)),
          "", "request_too_large"};
}

void check_body_headers(const HttpRequest& request) {
  if (folded(request.header("content-encoding").value_or("identity")) != "identity")
    throw ApiError(415, "the request's body is compressed. Send it as it is.");
  const auto length = request.header("content-length");
  if (const auto framing = request.header("transfer-encoding")) {
    if (length || folded(*framing) != "chunked")
      throw ApiError(400, "a body should have a Content-Length or be chunked, and not both.");
    return;
  }
  if (!length) throw ApiError(411, "the request has no Content-Length.");
  if (length->empty() || length->find_first_not_of("0123456789") != std::string::npos)
    throw ApiError(400, "the request's Content-Length isn't a number.");
  int64_t bytes = INT64_MAX;
  std::from_chars(length->data(), length->data() + length->size(), bytes);
  if (bytes > kMostBodyBytes) throw body_too_large();
}

class HttpExchange : public httplib::Server {
 public:
  HttpExchange(Connection& connection, HttpHandler& handler)
      : connection_(connection), handler_(handler) {
    svr_sock_ = 0;  // A server without a socket takes itself to be shutting down.
    set_pre_routing_handler([this](const httplib::Request&, httplib::Response& out) {
      respond(out, [&] { return on_head(); });
      return has_responded_ ? HandlerResponse::Handled : HandlerResponse::Unhandled;
    });
    Post("/v1/.*", [this](const httplib::Request& in, httplib::Response& out) {
      is_read_whole_ = true;
      respond(out, [&] { return handler_.on_body(request_, in.body, connection_); });
    });
    set_error_handler(HandlerWithResponse([this](const httplib::Request&, httplib::Response& out) {
      if (!has_responded_) respond(out, [&] { return HttpResponse::of(reading_error()); });
      return HandlerResponse::Handled;
    }));
    set_post_routing_handler([this](const httplib::Request&, httplib::Response& out) {
      out.headers.erase("Keep-Alive");
      if (!can_go_on() && !out.has_header("Connection")) out.set_header("Connection", "close");
    });
  }

  // Returns whether the connection can take another.
  bool serve_request() {
    request_ = {};
    has_responded_ = is_read_whole_ = false;
    connection_.allow(kMostHeadBytes);
    ConnectionStream stream(connection_);
    bool is_last = false;
    const bool is_done = process(stream, is_last, [this](httplib::Request& in) { take_head(in); });
    if (!has_responded_) connection_.write(closing_response(reading_error()));
    return connection_.flush() && is_done && !is_last && can_go_on();
  }

 private:
  // Since version 0.18, the library also takes the two ends' addresses.
  template <class Self = HttpExchange>
  bool process(httplib::Stream& stream, bool& is_last,
               const std::function<void(httplib::Request&)>& on_head) {
    Self& self = *this;
    if constexpr (requires { self.process_request(stream, false, is_last, on_head); }) {
      return self.process_request(stream, false, is_last, on_head);
    } else {
      return self.process_request(stream, "", 0, "", 0, false, is_last, on_head);
    }
  }

  void take_head(httplib::Request& in) {
    request_ = {.method = in.method, .path = in.path};
    for (const auto& [name, value] : in.headers) {
      const auto [entry, is_new] = request_.headers.emplace(folded(name), value);
      if (!is_new) entry->second += ", " + value;
    }
    takes_chunks_ = in.version != "HTTP/1.0";
    is_read_whole_ = !request_.header("transfer-encoding") &&
                     request_.header("content-length").value_or("0") == "0";
    // Responses are sent whole and uncompressed.
    in.ranges.clear();
    in.headers.erase("Accept-Encoding");
  }

  std::optional<HttpResponse> on_head() {
    std::optional<HttpResponse> response = handler_.on_head(request_);
    if (response) return response;
    check_body_headers(request_);
    connection_.allow(kMostBodyBytes);
    return {};
  }

  bool can_go_on() const { return is_read_whole_ && takes_chunks_ && !connection_.is_closing(); }

  ApiError reading_error() const {
    if (connection_.trouble() == Trouble::kTooSlow)
      return {408, fmt::format("the request didn't arrive within {} s.", kReadTimeout.count())};
    if (connection_.trouble() != Trouble::kTooLarge) return {400, "the request isn't valid HTTP."};
    if (!request_.method.empty()) return body_too_large();
    return {431, fmt::format("the headers are larger than {}.", format_bytes(kMostHeadBytes))};
  }

  void respond(httplib::Response& out, const std::function<std::optional<HttpResponse>()>& make) {
    std::optional<HttpResponse> response;
    try {
      response = make();
    } catch (const std::exception& error) {
      response = HttpResponse::of(ApiError::from(error));
    }
    if (!response) return;
    has_responded_ = true;
    handler_.on_response(request_, *response);
    out.status = response->status;
    for (const auto& [name, value] : response->headers) out.set_header(name, value);
    if (!response->stream) return out.set_content(response->body, response->type);

    const auto provider = [stream = std::move(response->stream)](size_t, httplib::DataSink& sink) {
      stream([&](std::string_view bytes) {
        if (!bytes.empty()) sink.write(bytes.data(), bytes.size());  // An empty chunk ends a body.
      });
      sink.done();
      return true;
    };
    takes_chunks_ ? out.set_chunked_content_provider(response->type, provider)
                  : out.set_content_provider(response->type, provider);
  }

  Connection& connection_;
  HttpHandler& handler_;
  HttpRequest request_;
  bool has_responded_ = false, is_read_whole_ = false, takes_chunks_ = false;
};

}  // namespace

std::optional<std::string> HttpRequest::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? std::nullopt : std::optional(found->second);
}

HttpResponse HttpResponse::of(const ApiError& error) {
  HttpResponse response{.status = error.status, .body = error.json()};
  if (error.status == 401) response.headers["WWW-Authenticate"] = "Bearer";
  if (error.status == 429) response.headers["Retry-After"] = "1";
  return response;
}

void serve_http(Connection& connection, HttpHandler& handler) {
  HttpExchange exchange(connection, handler);
  while (connection.await_request()) {
    if (!exchange.serve_request()) return connection.hang_up();
  }
}

std::string closing_response(const ApiError& error) {
  const std::string body = error.json();
  return fmt::format(
      "HTTP/1.1 {} Error\r\nConnection: close\r\nContent-Type: application/json\r\n"
      "Content-Length: {}\r\n\r\n{}",
      error.status, body.size(), body);
}

}  // namespace weft::serve
