#include "serve/api_error.h"

#include <nlohmann/json.hpp>

#include "core/json.h"
#include "core/log.h"

namespace weft::serve {
namespace {

const char* error_type(int status) {
  if (status == 401) return "authentication_error";
  if (status == 403) return "permission_error";
  if (status == 429) return "rate_limit_error";
  return status >= 500 ? "server_error" : "invalid_request_error";
}

}  // namespace

ApiError ApiError::from(const std::exception& error) {
  if (const auto* own = dynamic_cast<const ApiError*>(&error)) return *own;
  if (dynamic_cast<const InputError*>(&error) != nullptr) return {400, error.what()};
  note("weft: a request failed: {}", error.what());
  return {500, error.what()};
}

std::string ApiError::json() const {
  const auto or_null = [](const std::string& text) { return text.empty() ? Json() : Json(text); };
  const Json error = {{"message", what()},
                      {"type", error_type(status)},
                      {"param", or_null(param)},
                      {"code", or_null(code)}};
  return to_json_line({{"error", error}});
}

}  // namespace weft::serve
