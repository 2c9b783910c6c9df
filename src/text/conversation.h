#pragma once

#include <nlohmann/json.hpp>
#include <vector>

#include "core/json.h"

namespace weft {

// A conversation to be learned, or to be continued.
struct Conversation {
  // Each has "role" and "content", which are strings. The assistant's may also have a string
  // "reasoning_content" and a list "tool_calls". Any other keys are handed to the template.
  Json messages = Json::array();
  Json tools;                 // A list, or null.
  Json arguments;             // More variables for the template: an object, or null.
  std::vector<bool> learned;  // [messages]: true for the assistant's turns that are trained on.
};

}  // namespace weft
