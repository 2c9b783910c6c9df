#include "core/json.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/input.h"
#include "core/units.h"

namespace weft {
namespace {

// Calls visit(i) for each letter of `text` that isn't in a string.
template <class Visit>
void for_each_outside_strings(std::string_view text, const Visit& visit) {
  bool in_string = false;
  for (size_t i = 0; i < text.size(); ++i) {
    if (text[i] == '"') in_string = !in_string;
    if (!in_string) visit(i);
    if (in_string && text[i] == '\\') ++i;
  }
}

// Copying and printing a Json recurse, so depth is checked before one is built.
bool nests_too_deeply(std::string_view text) {
  int64_t depth = 0, deepest = 0;
  for_each_outside_strings(text, [&](size_t i) {
    if (text[i] == '[' || text[i] == '{') deepest = std::max(deepest, ++depth);
    if (text[i] == ']' || text[i] == '}') --depth;
  });
  return deepest > kMaxJsonDepth;
}

// Python writes a bare Infinity, which JSON lacks, and Transformers 4 has one in Mamba's settings.
// This is Transformers 5's spelling of it.
std::string with_infinities_spelled_out(std::string_view text) {
  constexpr std::string_view kWord = "Infinity";
  std::string result;
  size_t done = 0;
  for_each_outside_strings(text, [&](size_t i) {
    if (!text.substr(i).starts_with(kWord)) return;
    result.append(text.substr(done, i - done)).append(R"({"__float__": "Infinity"})");
    done = i + kWord.size();
  });
  return result.append(text.substr(done));
}

std::string dump(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

template <class Value>
Value parse(std::string_view text, std::string_view source) {
  if (text.empty()) refuse("{} is empty, and should hold JSON.", source);
  if (nests_too_deeply(text)) refuse("{} nests deeper than {} levels.", source, kMaxJsonDepth);
  try {
    return Value::parse(text);
  } catch (const Json::exception& error) {
    std::string_view reason = error.what();  // "[json.exception.kind.N] reason; last read: ..."
    reason.remove_prefix(reason.find("] ") + 2);
    refuse("{} is not valid JSON: {}.", source, reason.substr(0, reason.find("; last read")));
  }
}

}  // namespace

Json parse_json(std::string_view text, std::string_view source) {
  return parse<Json>(text, source);
}

SortedJson parse_sorted_json(std::string_view text, std::string_view source) {
  return parse<SortedJson>(text, source);
}

Json read_json_object(const Path& path) {
  Json value = parse_json(with_infinities_spelled_out(read_text(path, 64 * kMiB)), path.string());
  if (!value.is_object()) {
    refuse("{} should hold a JSON object, and holds a JSON {}.", path.string(), value.type_name());
  }
  return value;
}

void write_json(const Path& path, const Json& value) { write_file(path, dump(value, 2) + "\n"); }

std::string to_json_line(const Json& value) { return dump(value, -1); }

}  // namespace weft
