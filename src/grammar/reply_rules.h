#pragma once

#include <memory>
#include <string>

#include "core/json.h"

namespace weft {

// What a reply must be, after any reasoning.
struct ReplyRules {
  enum class Calls : uint8_t {
    kNone,      // The answer is never a call.
    kAuto,      // It may be. A call of a tool that is "strict" fits its parameters.
    kRequired,  // It is one call or more, whose arguments fit the tools' parameters.
  };

  // A JSON schema for the answer, if that isn't a call. {"type": "object"} is any JSON object.
  std::shared_ptr<const Json> schema;
  std::string schema_name = "the schema";  // For messages: a file, or a field of a request.
  Calls calls = Calls::kAuto;              // Of ReplyFormat::tools.
  std::string tool;                        // With kRequired: the one to call, or empty for any.
  bool parallel_calls = true;              // Whether one call may follow another.
};

}  // namespace weft
