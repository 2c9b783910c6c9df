#include "data/conversation.h"

#include <algorithm>
#include <map>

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
    {"tool", "tool"},           {"observation", "tool"},
    {"function", "tool"},       {"function_response", "tool"},
    {"ipython", "tool"},
};

// JSON as Python writes it on one line, which is how models have seen it.
std::string spaced_json(const Json& value) {
  if (!value.is_structured()) return to_json_line(value);
  std::string text;
  for (const auto& [key, item] : value.items()) {
    if (!text.empty()) text += ", ";
    text += (value.is_object() ? to_json_line(key) + ": " : "") + spaced_json(item);
  }
  return value.is_object() ? "{" + text + "}" : "[" + text + "]";
}

// Tables and ShareGPT keep lists and objects as JSON inside a string.
Json unquoted(const Json& value, std::string_view what) {
  if (!value.is_string()) return value;
  const auto& text = value.get_ref<const std::string&>();
  return folded(text).empty() ? Json() : parse_json(text, what);
}

Json list_in(const Json& fields, const char* field) {
  const Json list = unquoted(fields.value(field, Json()), field);
  if (!list.is_array() && !list.is_null()) {
    refuse("{} should be a list, and is a JSON {}.", field, list.type_name());
  }
  return list.is_null() ? Json::array() : list;
}

// Text, or a list of parts that are all text.
std::string content_of(const Json& content) {
  if (content.is_null()) return "";
  if (!content.is_array()) return text_of(content, "a message's content");
  std::string text;
  for (const Json& part : content) {
    if (!part.contains("text") || part["text"].is_null()) {
      refuse("a message has a part that isn't text, such as an image.");
    }
    text += text_of(part["text"], "a part's text");
  }
  return text;
}

// {"type": "function", "function": {"name", "arguments"}}, with the arguments as an object.
Json to_tool_call(const Json& given) {
  Json call = given.contains("function") ? given : Json{{"type", "function"}, {"function", given}};
  Json& function = call["function"];
  if (!function.contains("name") || !function["name"].is_string())
    refuse("a tool call has no name.");
  Json arguments = unquoted(function["arguments"], "the text of a tool call's arguments");
  function["arguments"] = arguments.is_null() ? Json::object() : std::move(arguments);
  return call;
}

Json to_message(Json given) {
  if (!given.is_object()) refuse("a message should be an object with a role and content.");
  Json message = {{"role", nullptr}, {"content", nullptr}};
  for (const auto& [name, value] : given.items()) {
    const std::string key = folded(name);
    if (value.is_null()) continue;  // Parquet gives every message the keys of all.
    message[key == "from" ? "role" : (key == "value" ? "content" : key)] = std::move(value);
  }
  if (!message["role"].is_string()) refuse("a message has no role.");
  const std::string speaker = folded(message["role"].get<std::string>());
  if (!kRoles.contains(speaker)) {
    refuse("a message's role is {}, and not system, user, assistant or tool.",
           to_json_line(speaker.substr(0, 40)));
  }
  message["role"] = kRoles.at(speaker);

  Json calls = message.value("tool_calls", message.value("function_call", Json()));
  if (speaker == "function_call") calls = std::exchange(message["content"], "");
  calls = unquoted(calls, "a tool call");
  if (!calls.is_array() && !calls.is_null()) calls = Json::array({calls});
  message.erase("tool_calls");
  message.erase("function_call");
  for (const Json& call : calls) message["tool_calls"].push_back(to_tool_call(call));

  Json& content = message["content"];
  if (message["role"] == "tool" && content.is_object()) content = spaced_json(content);
  if (content.is_null() && calls.empty()) refuse("a message has no content.");
  content = content_of(content);
  return message;
}

Json message_from(std::string_view role, const std::string& content) {
  return {{"role", role}, {"content", content}};
}

// A list of messages, one message, or what `role` says.
Json to_messages(const Json& value, std::string_view role, std::string_view field) {
  Json messages = Json::array();
  if (value.is_array()) {
    for (const Json& message : value) messages.push_back(to_message(message));
  } else {
    messages.push_back(value.is_object() ? to_message(value)
                                         : message_from(role, text_of(value, field)));
  }
  return messages;
}

// What comes before the reply.
Json context_of(const Json& fields) {
  if (fields.contains("messages")) return to_messages(list_in(fields, "messages"), "", "");
  Json messages = Json::array();
  if (!fields.contains("instruction")) {
    return fields.contains("prompt") ? to_messages(fields["prompt"], "user", "prompt") : messages;
  }
  for (const Json& exchange : list_in(fields, "history")) {
    if (!exchange.is_array() || exchange.size() != 2) {
      refuse("history should be a list of [question, answer] pairs.");
    }
    messages.push_back(message_from("user", text_of(exchange[0], "history")));
    messages.push_back(message_from("assistant", text_of(exchange[1], "history")));
  }
  const std::string instruction = text_of(fields["instruction"], "instruction");
  const std::string input = text_of(fields.value("input", Json("")), "input");
  const char* between = instruction.empty() || input.empty() ? "" : "\n";
  messages.push_back(message_from("user", instruction + between + input));
  return messages;
}

Json tools_of(const Json& fields) {
  Json tools;
  for (const Json& tool : list_in(fields, "tools")) {
    const Json given = unquoted(tool, "a tool");
    if (!given.is_object()) refuse("a tool should be an object with a name.");
    const bool bare = !given.contains("type") && !given.contains("function");  // ShareGPT's are.
    tools.push_back(bare ? Json{{"type", "function"}, {"function", given}} : given);
  }
  return tools;
}

bool is_assistants(const Json& message) { return message["role"] == "assistant"; }

bool say_the_same(const Json& a, const Json& b) { return SortedJson(a) == SortedJson(b); }

// A prompt of plain text beside whole conversations is only their title.
void require_prompt_within(const Json& messages, const Json& pair, const std::string& side) {
  if (!pair.value("prompt", Json()).is_array()) return;
  const Json prompt = context_of(pair);
  if (std::mismatch(prompt.begin(), prompt.end(), messages.begin(), messages.end(), say_the_same)
          .first != prompt.end())
    refuse("{} is a whole conversation, and doesn't begin with the prompt's messages.", side);
}

size_t turns_after_parting(const Json& messages, const Json& pair, const std::string& side) {
  const char* name = side == "chosen" ? "rejected" : "chosen";
  const Json other = to_messages(pair.at(name), "assistant", name);
  const auto parting =
      std::mismatch(messages.begin(), messages.end(), other.begin(), other.end(), say_the_same);
  return std::max<size_t>(1, std::count_if(parting.first, messages.end(), is_assistants));
}

void add_paragraph(Json& message, const std::string& text) {
  auto& content = message["content"].get_ref<std::string&>();
  content += (content.empty() ? "" : "\n") + text;
}

}  // namespace

Conversation to_conversation(const Json& fields, const std::string& reply) {
  Conversation conversation{.tools = tools_of(fields)};
  Json& messages = conversation.messages;
  size_t learned_turns = SIZE_MAX;  // Counted from the end.
  if (fields.contains(reply)) {
    messages = to_messages(fields[reply], "assistant", reply);
    if (messages.empty()) refuse("{} has no messages.", reply);
    // A pair may give each side's whole conversation, and then the reply starts where they part.
    const bool whole = !is_assistants(messages[0]) && reply != "completion";
    const bool learns_history = reply == "completion" && fields.contains("history");
    if (!learns_history) {
      learned_turns = whole ? turns_after_parting(messages, fields, reply)
                            : std::ranges::count_if(messages, is_assistants);
    }
    if (whole) require_prompt_within(messages, fields, reply);
    const Json context = whole ? Json::array() : context_of(fields);
    messages.insert(messages.begin(), context.begin(), context.end());
  } else {
    messages = context_of(fields);
  }

  if (messages.empty()) refuse("the conversation has no messages.");
  if (!is_assistants(messages.back())) {
    refuse("the last turn is the {}'s, so there is nothing to learn.",
           messages.back()["role"].get<std::string>());
  }
  const std::string system = text_of(fields.value("system", Json("")), "system");
  if (!system.empty() && messages[0]["role"] != "system") {
    messages.insert(messages.begin(), message_from("system", system));
  }
  if (is_assistants(messages[0]) && messages.size() == 1) refuse("the reply has no prompt.");

  size_t turns_left = std::ranges::count_if(messages, is_assistants);
  for (const Json& message : messages) {
    if (!is_assistants(message)) continue;
    const bool muted = message.value("weight", Json(1)) == 0;  // As OpenAI's format has it.
    conversation.learned.push_back(turns_left-- <= learned_turns && !muted);
  }
  return conversation;
}

bool spell_out_tools(Conversation& conversation) {
  if (conversation.tools.is_null()) return false;
  Json& messages = conversation.messages;
  if (messages[0]["role"] != "system")
    messages.insert(messages.begin(), message_from("system", ""));
  add_paragraph(messages[0], "<tools>");
  for (const Json& tool : conversation.tools) add_paragraph(messages[0], spaced_json(tool));
  add_paragraph(messages[0], "</tools>");
  conversation.tools = nullptr;
  return true;
}

bool spell_out_tool_calls(Conversation& conversation) {
  bool any = false;
  for (Json& message : conversation.messages) {
    for (const Json& call : message.value("tool_calls", Json())) {
      add_paragraph(message, "<tool_call>\n" + spaced_json(call["function"]) + "\n</tool_call>");
    }
    any |= message.erase("tool_calls") > 0;
  }
  return any;
}

}  // namespace weft
