#pragma once

// Converts the many formats of a message to the one that chat templates take.

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

#include "core/json.h"

namespace weft {

struct Message {
  Json json;                  // As Conversation::messages holds it.
  bool masked = false;        // Marked as a turn that is not to be learned.
  bool is_bare_call = false;  // A tool call on its own, which joins the assistant's turn before it.

  bool is_assistants() const { return json["role"] == "assistant"; }
};

Message to_message(const Json& given);
Message message_from(std::string_view role, const std::string& content);

// JSON as Python writes it on one line, which is how models have seen it.
std::string spaced_json(const Json& value);
// Tables and ShareGPT keep lists and objects as JSON inside a string. A blank string gives null.
Json unquoted(const Json& value, std::string_view what);

}  // namespace weft
