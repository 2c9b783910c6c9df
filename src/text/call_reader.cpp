#include "text/call_reader.h"

#include <algorithm>
#include <cctype>
#include <nlohmann/json.hpp>
#include <set>

#include "text/literal_reader.h"
#include "text/reasoning.h"

namespace weft {
namespace {

constexpr size_t kMaxHeaderBytes = 64, kMaxKeyBytes = 256;

// `schemas`, and those that they refer to or combine.
std::vector<const Json*> with_subschemas(std::vector<const Json*> schemas, const Json& root) {
  std::set<const Json*> seen(schemas.begin(), schemas.end());
  const auto add = [&](const Json& schema) {
    if (seen.insert(&schema).second) schemas.push_back(&schema);
  };
  for (size_t i = 0; i < schemas.size(); ++i) {  // The list grows meanwhile.
    const Json& schema = *schemas[i];
    for (const char* keyword : {"anyOf", "oneOf", "allOf"}) {
      if (schema.contains(keyword)) std::ranges::for_each(schema[keyword], add);
    }
    if (!schema.contains("$ref") || !schema["$ref"].is_string()) continue;
    if (const Json* target = find_reference(root, schema["$ref"].get<std::string>())) add(*target);
  }
  return schemas;
}

std::string_view type_of(const Json& value) {
  return value.is_number_integer() ? "integer" : value.type_name();
}

// The names of the types that an argument may have, or none if the tool doesn't say.
std::set<std::string_view> argument_types(const Tool& tool, const std::string& key) {
  if (tool.parameters == nullptr) return {};
  const Json& root = *tool.parameters;
  std::vector<const Json*> schemas;
  for (const Json* object : with_subschemas({&root}, root)) {
    if (object->contains("properties") && (*object)["properties"].contains(key)) {
      schemas.push_back(&(*object)["properties"][key]);
    } else if (object->contains("additionalProperties")) {
      schemas.push_back(&(*object)["additionalProperties"]);
    }
  }
  std::set<std::string_view> types;
  for (const Json* schema : with_subschemas(std::move(schemas), root)) {
    if (schema->contains("const")) types.insert(type_of((*schema)["const"]));
    if (schema->contains("enum")) {
      for (const Json& value : (*schema)["enum"]) types.insert(type_of(value));
    }
    if (!schema->contains("type")) continue;
    for (const Json& name : (*schema)["type"]) {
      if (name.is_string()) types.insert(name.get_ref<const std::string&>());
    }
  }
  if (types.contains("number")) types.insert("integer");
  return types;
}

// The JSON for an argument that is written without quotes: only its schema can tell 12 from "12".
std::string typed_argument(std::string_view text, const std::set<std::string_view>& types) {
  TextCursor cursor{stripped(text)};
  if (std::optional<std::string> json = read_literal(cursor); json && cursor.at_end()) {
    const std::string_view type = type_of(Json::parse(*json));
    if (type != "string" && (!types.contains("string") || types.contains(type))) return *json;
  }
  return json_quoted(text);
}

class CallReader {
 public:
  CallReader(TextCursor& cursor, const CallFormat& format, std::span<const Tool> tools)
      : cursor_(cursor), format_(format), tools_(tools) {}

  std::vector<ToolCall> calls() {
    std::vector<ToolCall> found;
    if (!cursor_.take(format_.open)) return {};
    size_t end = cursor_.at;
    while (std::optional<ToolCall> next = call()) {
      found.push_back(std::move(*next));
      end = cursor_.at;
      if (!format_.shares_tags || !cursor_.take(format_.separator)) break;
    }
    cursor_.at = end;
    if (found.empty() || (!cursor_.take(format_.close) && !format_.may_omit_close)) return {};
    if (format_.is_bare) {
      cursor_.skip_blanks();
      if (!cursor_.at_end()) return {};
    }
    return found;
  }

 private:
  using Style = CallFormat::Style;

  std::optional<ToolCall> call() {
    if (format_.style == Style::kObject) return object_call();
    const Tool* tool = cursor_.take(format_.before_name) ? name() : nullptr;
    if (tool == nullptr || !end_of_header()) return {};
    std::optional<std::string> json = format_.style == Style::kTagged   ? tagged_arguments(*tool)
                                      : format_.style == Style::kPython ? python_arguments()
                                                                        : object();
    if (!json || !cursor_.take(format_.after_arguments)) return {};
    return ToolCall{std::string(tool->name), std::move(*json)};
  }

  const Tool* name() {
    cursor_.skip_blanks();
    const size_t start = cursor_.at;
    for (const Tool& tool : tools_) {
      if (cursor_.take_exactly(tool.name)) {
        const char next = cursor_.peek();
        const bool goes_on = std::isalnum(static_cast<unsigned char>(next)) != 0 || next == '_' ||
                             next == '-' || next == '.';
        if (!goes_on) return &tool;
      }
      cursor_.at = start;
    }
    return nullptr;
  }

  bool end_of_header() {
    if (format_.header_end.empty()) return cursor_.take(format_.after_name);
    return cursor_.seek(format_.header_end, kMaxHeaderBytes) && cursor_.take(format_.header_end);
  }

  std::optional<std::string> object() {
    cursor_.skip_blanks();
    return cursor_.peek() == '{' ? read_literal(cursor_) : std::nullopt;
  }

  // It gives up at the first member that no call has, so that other JSON isn't held back.
  std::optional<ToolCall> object_call() {
    ToolCall found{.arguments = "{}"};
    if (!cursor_.take("{")) return {};
    do {
      const bool is_name = cursor_.take(R"("name" :)");
      const bool is_arguments =
          !is_name && (cursor_.take(R"("arguments" :)") || cursor_.take(R"("parameters" :)"));
      if (!is_name && !is_arguments && !cursor_.take(R"("id" :)") && !cursor_.take(R"("type" :)"))
        return {};
      std::optional<std::string> json = read_literal(cursor_);
      if (!json) return {};
      const std::string text = json->starts_with('"') ? Json::parse(*json).get<std::string>() : "";
      if (is_name) {
        if (std::ranges::count(tools_, text, &Tool::name) == 0) return {};
        found.name = text;
      } else if (is_arguments) {
        found.arguments = json->starts_with('"') ? stripped(text) : *json;
        if (!found.arguments.starts_with('{') || !Json::accept(found.arguments)) return {};
      }
    } while (cursor_.take(","));
    if (found.name.empty() || !cursor_.take("}")) return {};
    return found;
  }

  static void add_member(std::string& members, std::string_view key, const std::string& json) {
    members.append(members.empty() ? "" : ", ").append(json_quoted(key)).append(": ").append(json);
  }

  std::optional<std::string> python_arguments() {
    std::string members;
    do {
      const std::string_view key = read_bare_word(cursor_);
      if (key.empty()) break;
      const std::optional<std::string> json =
          cursor_.take("=") ? read_literal(cursor_) : std::nullopt;
      if (!json) return {};
      add_member(members, key, *json);
    } while (cursor_.take(","));
    return "{" + members + "}";
  }

  std::optional<std::string> tagged_arguments(const Tool& tool) {
    const std::string_view key_end = format_.key_close.substr(0, format_.key_close.find('>') + 1);
    std::string members;
    while (cursor_.take(format_.key_open)) {
      const size_t start = cursor_.at;
      if (!cursor_.seek(key_end, kMaxKeyBytes)) return {};
      const std::string key(cursor_.since(start));
      const std::optional<std::string_view> text =
          cursor_.take(format_.key_close) ? tagged_value() : std::nullopt;
      if (!text) return {};
      add_member(members, key, typed_argument(*text, argument_types(tool, key)));
    }
    return "{" + members + "}";
  }

  // A value may hold its own closing tag, so that counts only before an argument or the call's end.
  std::optional<std::string_view> tagged_value() {
    const std::string_view tag = stripped(format_.value_close);
    if (format_.key_close.ends_with('\n')) cursor_.take_exactly("\n");
    const size_t start = cursor_.at;
    while (cursor_.seek(tag)) {
      std::string_view text = cursor_.since(start);
      const size_t end = cursor_.at += tag.size();
      const bool is_last = cursor_.take(format_.key_open) || cursor_.take(format_.after_arguments);
      cursor_.at = end;
      if (!is_last) continue;
      if (format_.value_close.starts_with('\n') && text.ends_with('\n')) text.remove_suffix(1);
      return text;
    }
    return {};
  }

  TextCursor& cursor_;
  const CallFormat& format_;
  std::span<const Tool> tools_;
};

}  // namespace

std::vector<ToolCall> read_tool_calls(TextCursor& cursor, const CallFormat& format,
                                      std::span<const Tool> tools) {
  const size_t start = cursor.at;
  std::vector<ToolCall> calls = CallReader(cursor, format, tools).calls();
  if (calls.empty()) cursor.at = start;
  return calls;
}

}  // namespace weft
