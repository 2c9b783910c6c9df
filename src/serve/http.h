#pragma once

// HTTP/1.1 on one connection. cpp-httplib parses and writes it, and stays behind this header.

#include <functional>
#include <map>

#include "serve/api_error.h"
#include "serve/connection.h"

namespace weft::serve {

struct HttpRequest {
  std::string method, path;
  // By their names in lower case. The values of a repeated header are joined with commas.
  std::map<std::string, std::string> headers;

  std::optional<std::string> header(const std::string& name) const;
};

struct HttpResponse {
  using Write = std::function<void(std::string_view)>;

  static HttpResponse of(const ApiError& error);

  int status = 200;
  std::string type = "application/json";
  std::string body;
  std::function<void(const Write&)> stream;  // If set, it writes the body, after the headers.
  std::map<std::string, std::string> headers;
};

// What the server makes of requests. An exception is answered as an ApiError.
class HttpHandler {
 public:
  virtual ~HttpHandler() = default;
  // Gets each request before its body is read. Returns nothing for a POST whose body it wants.
  virtual std::optional<HttpResponse> on_head(const HttpRequest& request) = 0;
  virtual HttpResponse on_body(const HttpRequest& request, std::string_view body,
                               Connection& connection) = 0;
  // Gets each response before it is sent, errors included.
  virtual void on_response(const HttpRequest& request, HttpResponse& response) = 0;
};

// Answers one request after another, until either side is done.
void serve_http(Connection& connection, HttpHandler& handler);

// A whole response, for a client whose request won't be read.
std::string closing_response(const ApiError& error);

}  // namespace weft::serve
