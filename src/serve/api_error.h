#pragma once

#include <string>

#include "core/error.h"

namespace weft::serve {

// A request that is answered with an error. Any other InputError is answered with 400, and any
// other exception with 500.
class ApiError : public InputError {
 public:
  // `field` is the path of the request's field that is at fault, and `name` a word for programs to
  // test. Either may be empty.
  ApiError(int http_status, const std::string& message, std::string field = "",
           std::string name = "")
      : InputError(message), status(http_status), param(std::move(field)), code(std::move(name)) {}

  static ApiError from(const std::exception& error);

  // In OpenAI's shape.
  std::string json() const;

  int status;
  std::string param, code;
};

}  // namespace weft::serve
