#pragma once

// The many ways that people write a conversation down, as the one that chat templates take.

#include <nlohmann/json.hpp>
#include <vector>

#include "core/json.h"

namespace weft {

struct Conversation {
  Json messages = Json::array();  // Each is {"role", "content", ...}; the last is the assistant's.
  Json tools;                     // A list, or null.
  std::vector<bool> learned;      // One for each of the assistant's turns.
};

// From the fields of a record and the name of its reply: "completion", "chosen" or "rejected".
// The assistant's turns are learned, but for those in the prompt of a reply.
Conversation to_conversation(const Json& fields, const std::string& reply);

// For a template that knows nothing of tools, and would drop them: these put the tools in the
// system message, and the calls in the assistant's text. Both say whether there were any.
bool spell_out_tools(Conversation& conversation);
bool spell_out_tool_calls(Conversation& conversation);

}  // namespace weft
