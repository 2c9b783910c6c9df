#pragma once

#include <atomic>
#include <list>
#include <thread>

#include "serve/http.h"

namespace weft::serve {

// Accepts connections, and serves each on a thread of its own. None of its threads takes signals.
class Listener {
 public:
  // Connections beyond `most` are answered with 503.
  Listener(Socket socket, HttpHandler& handler, int64_t most);
  // Waits for the requests that have begun.
  ~Listener();

  // Refuses new connections, and closes the others as soon as they are idle.
  void close() const { closing_.ring(); }
  // After close(): whether every connection has ended.
  bool is_done() const { return is_done_; }

 private:
  struct Client {
    std::atomic<bool> has_ended = false;
    std::jthread thread;
  };

  void accept_until_closed();
  void admit(Socket socket);

  Socket socket_;
  HttpHandler& handler_;
  int64_t most_;
  Bell closing_;
  std::list<Client> clients_;
  std::atomic<bool> is_done_ = false;
  std::jthread thread_;
};

}  // namespace weft::serve
