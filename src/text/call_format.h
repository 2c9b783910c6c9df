#pragma once

// How each family of models writes tool calls. The parser reads replies by this table, and the
// grammar writes them by it.

#include <array>
#include <string_view>
#include <vector>

#include "core/json.h"

namespace weft {

// A call is: open, before_name, the name, after_name, the arguments, after_arguments, close. The
// whitespace in these is what templates write, and a reply may have more or less.
struct CallFormat {
  enum class Style : uint8_t {
    kObject,  // The name and the arguments are members of one JSON object, in any order.
    kJson,    // {"town": "Oslo", "days": 2}
    kPython,  // town="Oslo", days=2
    kGemma,   // {town:<|"|>Oslo<|"|>,days:2}
    kTagged,  // For each: key_open, the key, key_close, the value, value_close. Text has no quotes.
  };

  // Those that a model with this template may write, the likeliest first. `adapted_source` has the
  // preamble of AdaptedTemplate.
  static std::vector<const CallFormat*> of(std::string_view source,
                                           std::string_view adapted_source);

  std::array<std::string_view, 2> signs;  // A template that has both uses this format.
  Style style = Style::kObject;
  std::string_view open, close;
  std::string_view separator;  // Between two calls.
  bool shares_tags = false;    // One `open` and one `close` stand around all the calls.
  std::string_view before_name = R"({"name": ")", after_name = R"(", "arguments": )";
  std::string_view after_arguments = "}";
  std::string_view key_open, key_close, value_close;

  // If it is given, then the name may be followed by any few words that end with this.
  std::string_view header_end;
  bool may_omit_close = false;
  bool is_bare = false;    // No tag marks the calls, so they must begin a line and end the reply.
  bool is_single = false;  // The template takes one call in a turn.
};

inline constexpr std::string_view kGemmaQuote = R"(<|"|>)";

// A view of one of a conversation's tools.
struct Tool {
  // Those that have a name, with or without OpenAI's wrapper "function".
  static std::vector<Tool> list(const Json& tools);

  std::string_view name;
  const Json* parameters = nullptr;  // A JSON schema, if it has one.
  bool is_strict = false;
};

// The part of a JSON schema that a "$ref" such as "#/$defs/Town" names, or null if it has none.
const Json* find_reference(const Json& schema, std::string_view reference);

}  // namespace weft
