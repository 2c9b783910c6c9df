#pragma once

#include <atomic>
#include <deque>

#include "serve/access.h"
#include "serve/engine_loop.h"
#include "serve/served_model.h"

namespace weft::serve {

// The models that a server has. The first is the base, and the others are its adapters.
struct Catalogue {
  std::deque<ServedModel> models;
  Sampling defaults;
  uint64_t seed = 0;  // Gives a seed to each request that has none.
  int64_t context = 0;
};

// What each path of the API does. It borrows its arguments.
class Routes : public HttpHandler {
 public:
  Routes(const Access& access, const Catalogue& catalogue, EngineLoop& loop,
         ServerMetrics& metrics);

  std::optional<HttpResponse> on_head(const HttpRequest& request) override;
  HttpResponse on_body(const HttpRequest& request, std::string_view body,
                       Connection& connection) override;
  void on_response(const HttpRequest& request, HttpResponse& response) override;

 private:
  HttpResponse get(const std::string& path) const;
  const ServedModel& model_named(const std::string& name) const;
  Json describe(const ServedModel& model) const;

  const Access& access_;
  const Catalogue& catalogue_;
  EngineLoop& loop_;
  ServerMetrics& metrics_;
  const int64_t started_;
  const RandomKey id_key_;
  std::atomic<uint64_t> queries_ = 0;
  std::mutex large_query_;
};

}  // namespace weft::serve
