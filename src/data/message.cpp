#include "data/message.h"

#include <map>
#include <set>

#include "core/error.h"
#include "data/shape.h"

namespace weft {
namespace {

const std::map<std::string, std::string> kRoles = {
    {"system", "system"},       {"developer", "system"},
    {"user", "user"},           {"human", "user"},
    {"assistant", "assistant"}, {"gpt", "assistant"},
    {"chatgpt", "assistant"},   {"bot", "assistant"},
    {"model", "assistant"},     {"function_call", "assistant"},
    {"tool_call", "assistant"}, {"tool", "tool"},
    {"observation", "tool"},    {"function", "tool"},
    {"tool_response", "tool"},  {"function_response", "tool"},
    {"ipython", "tool"},
};

// Keys that say whether a turn is learned, each with the value that means no.
const std::map<std::string, bool> kTurnFlags = {
    {"weight", false},     {"loss", false},  {"loss_mask", false}, {"loss_weight", false},
    {"loss_scale", false}, {"train", false}, {"training", false},  {"trainable", false},
    {"learn", false},      {"label", false}, {"mask", true},       {"masked", true}};

// The keys, and the types of a content's parts, that hold the assistant's reasoning.
const std::set<std::string> kReasoningNames = {
    "reasoning_content", "reasoning", "thinking", "think", "thought", "thoughts"};

// {"type": "function", "function": {"name", "arguments"}}. The arguments are JSON, or its text.
Json to_tool_call(const Json& quoted) {
  const Json given = unquoted(quoted, "a tool call");
  Json call = given.contains("function") ? given : Json{{"type", "function"}, {"function", given}};
  Json& function = call["function"];
  if (!function.contains("name") || !function["name"].is_string())
    refuse("a tool call has no name.");
  if (call["type"].is_null()) call["type"] = "function";
  for (const char* other_name : {"parameters", "args", "input"}) {
    if (!function.value("arguments", Json()).is_null() || !function.contains(other_name)) continue;
    function["arguments"] = Json(function[other_name]);
    function.erase(other_name);
  }
  if (unquoted(function["arguments"], "the text of a tool call's arguments").is_null())
    function["arguments"] = Json::object();
  return call;
}

// A tool's result may be a list of parts, or any other JSON.
bool is_part(const Json& item) {
  if (!item.contains("type")) return false;
  return item.contains("text") || item.contains("value") ||
         (item["type"].is_string() && names_media(item["type"].get<std::string>()));
}

// `object` is a message, or a part of its content.
void require_text_alone(const Json& object) {
  for (const auto& [key, value] : object.items()) {
    const bool is_type = key == "type" && value.is_string();
    const std::string name = folded(is_type ? value.get<std::string>() : key);
    if (is_type ? names_media(name) : holds_media(name, value)) {
      refuse("a message has {}, which isn't text. Weft trains without images, audio or video.",
             to_json_line(name));
    }
  }
}

// What a message says, gathered from its keys and from the parts of its content.
struct Saying {
  std::string text, reasoning;
  Json calls = Json::array();

  void add_calls(const Json& given) {
    const Json all = unquoted(given, "a tool call");
    if (all.is_null()) return;
    for (const Json& call : all.is_array() ? all : Json::array({all}))
      calls.push_back(to_tool_call(call));
  }

  // Some servers log the same reasoning under two names.
  void add_reasoning(const Json& given) {
    Saying inner;
    inner.add_content(given);
    if (inner.text.empty() || inner.text == reasoning) return;
    reasoning += (reasoning.empty() ? "" : "\n") + inner.text;
  }

  void add_content(const Json& content) {
    if (!content.is_array()) {
      text += text_of(content, "a message's content");
      return;
    }
    for (const Json& part : content) part.is_object() ? add_part(part) : add_content(part);
  }

  void add_part(const Json& part) {
    require_text_alone(part);
    const Json named = part.value("type", Json());
    const std::string type = named.is_string() ? folded(named.get<std::string>()) : "text";
    Json value;
    for (const char* key : {"text", "value", "content", type.c_str()}) {
      if (value.is_null()) value = part.value(key, Json());
    }
    const bool is_text = type == "text" || type == "input_text" || type == "output_text";
    if (!value.is_null() && is_text) return add_content(value);
    if (!value.is_null() && kReasoningNames.contains(type)) return add_reasoning(value);
    if (!value.is_null() && type == "tool_call") return add_calls(value);
    if (is_text) refuse("a message has a part with no text in it.");
    refuse("a message has a part of type {}, which isn't text.", to_json_line(type.substr(0, 40)));
  }
};

// With its keys in lower case, and without nulls: Parquet gives every message the keys of all.
Json with_usual_keys(const Json& given) {
  if (!given.is_object()) refuse("a message should be an object with a role and content.");
  Json message = Json::object();
  for (const auto& [name, value] : given.items()) {
    if (!value.is_null()) message[folded(name)] = value;
  }
  for (const auto& [other, usual] : {std::pair("from", "role"), {"value", "content"}}) {
    if (!message.contains(other) || message.contains(usual)) continue;
    message[usual] = Json(message[other]);
    message.erase(other);
  }
  return message;
}

}  // namespace

Message to_message(const Json& given) {
  const Json keys = with_usual_keys(given);
  if (!keys.value("role", Json()).is_string()) refuse("a message has no role.");
  const std::string speaker = folded(keys["role"].get<std::string>());
  if (!kRoles.contains(speaker)) {
    refuse("a message's role is {}, and not system, user, assistant or tool.",
           to_json_line(speaker.substr(0, 40)));
  }
  require_text_alone(keys);
  Message message = message_from(kRoles.at(speaker), "");
  message.is_bare_call = speaker == "tool_call";
  const bool content_is_call = message.is_bare_call || speaker == "function_call";
  const bool replies = message.is_assistants();

  Saying saying;
  for (const auto& [key, value] : keys.items()) {
    const std::optional<bool> flag = kTurnFlags.contains(key) ? truth_of(value) : std::nullopt;
    const bool masks = flag && *flag == kTurnFlags.at(key);
    if (key == "role") continue;
    if (key == "tool_calls" || key == "function_call" || (key == "content" && content_is_call)) {
      saying.add_calls(value);
    } else if (key == "content") {
      const bool is_parts = value.is_array() && !value.empty() && is_part(value[0]);
      const bool is_result = message.json["role"] == "tool" && value.is_structured() && !is_parts;
      saying.add_content(is_result ? Json(spaced_json(value)) : value);
    } else if (replies && kReasoningNames.contains(key) &&
               (value.is_string() || value.is_array())) {
      saying.add_reasoning(value);
    } else if (masks || (flag && replies)) {
      message.masked |= masks;
    } else {
      message.json[key] = value;
    }
  }
  if (!keys.contains("content") && saying.calls.empty()) refuse("a message has no content.");
  message.json["content"] = saying.text;
  // Some datasets give the reasoning both in a field and in the content.
  const size_t end_of_block = saying.text.find("</think>");
  const bool is_repeated =
      end_of_block != std::string::npos && saying.text.find(saying.reasoning) < end_of_block;
  if (!saying.reasoning.empty() && !is_repeated)
    message.json["reasoning_content"] = saying.reasoning;
  if (!saying.calls.empty()) message.json["tool_calls"] = saying.calls;
  return message;
}

Message message_from(std::string_view role, const std::string& content) {
  return {.json = Json{{"role", role}, {"content", content}}};
}

std::string spaced_json(const Json& value) {
  if (!value.is_structured()) return to_json_line(value);
  std::string text;
  for (const auto& [key, item] : value.items()) {
    if (!text.empty()) text += ", ";
    text += (value.is_object() ? to_json_line(key) + ": " : "") + spaced_json(item);
  }
  return value.is_object() ? "{" + text + "}" : "[" + text + "]";
}

Json unquoted(const Json& value, std::string_view what) {
  if (!value.is_string()) return value;
  const auto& text = value.get_ref<const std::string&>();
  return folded(text).empty() ? Json() : parse_json(text, what);
}

}  // namespace weft
