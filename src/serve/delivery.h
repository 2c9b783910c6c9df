#pragma once

#include "serve/engine_loop.h"
#include "serve/http.h"
#include "serve/responder.h"

namespace weft::serve {

// A request that is in the engine, and the way back to its client. Each method returns once the
// response is complete or the client has left.
class Delivery {
 public:
  Delivery(EngineLoop& loop, Query query, ServedModel::Prepared prepared, const std::string& model,
           RandomKey key, Stopwatch age);

  std::string whole(Connection& connection);
  void stream(Connection& connection, const HttpResponse::Write& write);

 private:
  Responder responder_;
  EngineLoop::Ticket ticket_;
};

}  // namespace weft::serve
