#include "serve/listener.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/socket.h>

#include "core/log.h"
#include "core/parallel.h"
#include "core/signals.h"

namespace weft::serve {
namespace {

void turn_away(const Socket& socket) {
  const std::string response =
      closing_response({503, "the server has too many connections. Try again.", "", "overloaded"});
  send(socket.descriptor(), response.data(), response.size(), MSG_DONTWAIT | MSG_NOSIGNAL);
}

}  // namespace

Listener::Listener(Socket socket, HttpHandler& handler, int64_t most)
    : socket_(std::move(socket)), handler_(handler), most_(most) {
  fcntl(socket_.descriptor(), F_SETFL, O_NONBLOCK);
  const SignalsHeld held;  // The new thread inherits the mask.
  thread_ = std::jthread([this] { accept_until_closed(); });
}

Listener::~Listener() { close(); }

void Listener::accept_until_closed() {
  pollfd watched[] = {{socket_.descriptor(), POLLIN}, {closing_.descriptor(), POLLIN}};
  while (watched[1].revents == 0) {
    poll(watched, 2, /*timeout=*/1000);
    clients_.remove_if([](const Client& client) { return client.has_ended.load(); });
    while (Socket socket = socket_.accept()) admit(std::move(socket));
    if (errno == EMFILE || errno == ENFILE) {
      note_once("warning: connections are waiting for file descriptors. Raise `ulimit -n`.");
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
    }
  }
  socket_ = {};
  clients_.clear();
  is_done_ = true;
}

void Listener::admit(Socket socket) {
  if (std::ssize(clients_) >= most_) return turn_away(socket);
  Client& client = clients_.emplace_back();
  const auto serve = [this, &client](Socket own) {
    set_thread_count(1);  // The cores are the engine's.
    try {
      Connection connection(std::move(own), closing_);
      serve_http(connection, handler_);
    } catch (const std::exception& error) {
      note("weft: a connection failed: {}", error.what());
    }
    client.has_ended = true;
  };
  try {
    client.thread = std::jthread(serve, std::move(socket));
  } catch (const std::system_error& error) {
    note_once(fmt::format("warning: a connection got no thread: {}.", error.what()));
    clients_.pop_back();
  }
}

}  // namespace weft::serve
