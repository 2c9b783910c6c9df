#pragma once

// Who may use the server.

#include <vector>

#include "serve/http.h"

namespace weft::serve {

struct Access {
  std::string host = "127.0.0.1";
  int64_t port = 8000;
  std::string key;                   // If it is empty, only programs on this machine are served.
  std::vector<std::string> origins;  // The sites whose pages may call the server.

  // Refuses any address but loopback unless there is a key.
  Socket listen() const;

  // These throw an ApiError. The first is for requests that a web page makes a browser send.
  void check_site(const HttpRequest& request) const;
  void check_key(const HttpRequest& request) const;

  // Adds the headers with which a browser shows the response to a page of one of `origins`.
  void share_with_site(const HttpRequest& request, HttpResponse& response) const;
};

}  // namespace weft::serve
