#pragma once

#include <span>
#include <string>

#include "text/call_format.h"
#include "text/text_cursor.h"

namespace weft {

struct ToolCall {
  std::string name;
  std::string arguments;  // The text of a JSON object.

  bool operator==(const ToolCall&) const = default;
};

// Reads the calls between one `open` and its `close`. Returns none, and doesn't move, unless they
// are whole and well formed, and are of `tools`.
std::vector<ToolCall> read_tool_calls(TextCursor& cursor, const CallFormat& format,
                                      std::span<const Tool> tools);

}  // namespace weft
