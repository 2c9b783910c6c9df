#pragma once

#include <functional>

#include "core/log.h"
#include "serve/access.h"
#include "session/job_config.h"

namespace weft::serve {

struct ServerOptions {
  Access access;
  std::string name;                   // By default, the model's as it was given.
  std::vector<std::string> adapters;  // Each is NAME=DIR.
  std::optional<int64_t> context;     // By default, all the model's positions that fit.
  int64_t queue = 1024;
};

// The OpenAI API for a model and its adapters.
class Server {
 public:
  // Takes the port, and then loads the model. Clients that connect meanwhile wait.
  Server(const JobConfig& config, const ServerOptions& options, LogSink sink);
  ~Server();

  std::string url() const;  // Such as http://127.0.0.1:8000/v1.
  int port() const;
  std::vector<std::string> names() const;

  // Runs the engine on this thread, which must be the one that made the server. Once `should_stop`
  // returns true, it takes no new connections, and returns when every request has been answered.
  void run(const std::function<bool()>& should_stop);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace weft::serve
