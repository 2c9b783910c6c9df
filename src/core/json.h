#pragma once

// Declarations only. A .cpp file that looks inside a Json includes <nlohmann/json.hpp> itself,
// which is slow to compile.

#include <nlohmann/json_fwd.hpp>
#include <string>
#include <string_view>

#include "core/files.h"

namespace weft {

// Keeps the order of keys, so look-ups are linear: not for objects as large as a vocabulary.
using Json = nlohmann::ordered_json;

constexpr int kMaxJsonDepth = 128;

// Refuses bad syntax and nesting past kMaxJsonDepth. `source` names the text in messages.
Json parse_json(std::string_view text, std::string_view source);

// Sorts its keys, so it suits large objects.
using SortedJson = nlohmann::json;
SortedJson parse_sorted_json(std::string_view text, std::string_view source);

// A settings file of at most 64 MiB that holds one object.
Json read_json_object(const Path& path);
void write_json(const Path& path, const Json& value);

// One line. Bytes that aren't UTF-8 become U+FFFD, and numbers that aren't finite null.
std::string to_json_line(const Json& value);

}  // namespace weft
