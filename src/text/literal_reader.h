#pragma once

// Reads the values that models write in tool calls: JSON, Python's literals and Gemma 4's notation.

#include <optional>
#include <string>

#include "text/text_cursor.h"

namespace weft {

// Returns the value as the text of valid JSON. Numbers keep all their digits.
std::optional<std::string> read_literal(TextCursor& cursor);

// A name without quotes, which ends before whitespace or punctuation. It may be empty.
std::string_view read_bare_word(TextCursor& cursor);

// `text` as a JSON string.
std::string json_quoted(std::string_view text);

}  // namespace weft
