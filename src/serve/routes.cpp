#include "serve/routes.h"

#include <ctime>
#include <random>

#include "data/shape.h"
#include "serve/delivery.h"

namespace weft::serve {
namespace {

constexpr std::string_view kModelsPath = "/v1/models", kModelPrefix = "/v1/models/";

// Parsing and tokenizing take many times a body's size in memory, so larger bodies take turns.
constexpr int64_t kLargeBodyBytes = 256 * kKiB;

std::optional<Api> api_at(const std::string& path) {
  if (path == "/v1/chat/completions") return Api::kChat;
  return path == "/v1/completions" ? std::optional(Api::kCompletions) : std::nullopt;
}

// A form on any web page can send the other types, and a browser doesn't ask the server first.
void require_json_body(const HttpRequest& request) {
  const std::string type = request.header("content-type").value_or("");
  if (folded(type.substr(0, type.find(';'))) != "application/json")
    throw ApiError(415, "the request needs the header Content-Type: application/json.");
}

HttpResponse wrong_method(const char* allowed) {
  HttpResponse response = HttpResponse::of({405, fmt::format("this path takes {}.", allowed)});
  response.headers["Allow"] = allowed;
  return response;
}

}  // namespace

Routes::Routes(const Access& access, const Catalogue& catalogue, EngineLoop& loop,
               ServerMetrics& metrics)
    : access_(access),
      catalogue_(catalogue),
      loop_(loop),
      metrics_(metrics),
      started_(std::time(nullptr)),
      id_key_(RandomKey{std::random_device()()}.with(started_)) {}

std::optional<HttpResponse> Routes::on_head(const HttpRequest& request) {
  access_.check_site(request);
  // A browser's question before a request has no key, and neither has a cluster's probe.
  if (request.method == "OPTIONS" && request.header("origin")) return HttpResponse{.body = "{}"};
  if (request.path != "/health") access_.check_key(request);
  if (!api_at(request.path)) {
    HttpResponse response = get(request.path);
    const bool is_get = request.method == "GET" || request.method == "HEAD";
    return is_get ? std::move(response) : wrong_method("GET");
  }
  if (request.method != "POST") return wrong_method("POST");
  require_json_body(request);
  return {};
}

HttpResponse Routes::on_body(const HttpRequest& request, std::string_view body,
                             Connection& connection) {
  const Stopwatch age;
  const uint64_t number = queries_++;
  std::unique_lock turn(large_query_, std::defer_lock);
  if (std::ssize(body) > kLargeBodyBytes) turn.lock();
  Query query = parse_query(api_at(request.path).value(), body, catalogue_.defaults);
  const ServedModel& model = query.model ? model_named(*query.model) : catalogue_.models.front();
  ServedModel::Prepared prepared = model.prepare(query, RandomKey{catalogue_.seed}.bits(number));
  if (turn) turn.unlock();

  const bool streams = query.stream;
  const auto delivery = std::make_shared<Delivery>(loop_, std::move(query), std::move(prepared),
                                                   model.name(), id_key_.with(number), age);
  if (!streams) return {.body = delivery->whole(connection)};
  return {.type = "text/event-stream",
          .stream = [delivery, &connection](const auto& to) { delivery->stream(connection, to); },
          // The second keeps nginx from holding the events back.
          .headers = {{"Cache-Control", "no-cache"}, {"X-Accel-Buffering", "no"}}};
}

void Routes::on_response(const HttpRequest& request, HttpResponse& response) {
  access_.share_with_site(request, response);
  metrics_.count_response(response.status);
}

HttpResponse Routes::get(const std::string& path) const {
  if (path == "/health") return {.body = R"({"status":"ok"})"};
  if (path == "/metrics") return {.type = "text/plain; version=0.0.4", .body = metrics_.text()};
  if (path.starts_with(kModelPrefix))
    return {.body = to_json_line(describe(model_named(path.substr(kModelPrefix.size()))))};
  if (path != kModelsPath) {
    throw ApiError(404,
                   "there is no such path. The server has /v1/chat/completions, /v1/completions, "
                   "/v1/models, /health and /metrics.",
                   "", "unknown_url");
  }
  Json list = {{"object", "list"}, {"data", Json::array()}};
  for (const ServedModel& model : catalogue_.models) list["data"].push_back(describe(model));
  return {.body = to_json_line(list)};
}

const ServedModel& Routes::model_named(const std::string& name) const {
  const auto found = std::ranges::find(catalogue_.models, name, &ServedModel::name);
  if (found != catalogue_.models.end()) return *found;
  std::string known;
  for (const ServedModel& model : catalogue_.models)
    known += (known.empty() ? "" : ", ") + model.name();
  throw ApiError(404,
                 fmt::format("there is no model {}. The server has {}.",
                             to_json_line(name.substr(0, 200)), known),
                 "model", "model_not_found");
}

Json Routes::describe(const ServedModel& model) const {
  const ServedModel& base = catalogue_.models.front();
  return {{"id", model.name()},
          {"object", "model"},
          {"created", started_},
          {"owned_by", "weft"},
          {"parent", &model == &base ? Json() : Json(base.name())},
          {"max_model_len", catalogue_.context}};
}

}  // namespace weft::serve
