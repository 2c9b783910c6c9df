#include "serve/chat_query.h"

#include <set>

#include "core/error.h"
#include "data/message.h"
#include "data/shape.h"
#include "serve/limits.h"

namespace weft::serve {
namespace {

// Clients send a call back with its keys in any order, and with more of their own.
Json read_call(const Field& call) {
  if (const Field type = call["type"]) type.one_of({"function"});
  const Field function = call["function"], arguments = function["arguments"];
  if (!arguments.json().is_object() && !arguments.text().empty()) {
    try {
      parse_bounded_json(arguments.text(), "its text");
    } catch (const InputError& error) {
      const std::string_view why = error.what();
      arguments.reject(fmt::format("should hold JSON: {}", why.substr(0, why.size() - 1)));
    }
  }
  Json result = Json::object();
  if (const Field id = call["id"]) result["id"] = id.text();
  result["type"] = "function";
  result["function"] = {{"name", function["name"].text()}, {"arguments", arguments.json()}};
  return result;
}

Json read_content(const Field& content) {
  if (!content.json().is_array()) return content.text();
  std::string text;
  for (const Field& part : content.items(0, kMostValues)) {
    const Field type = part["type"];
    if (names_media(type.text()))
      type.reject("isn't text. Weft takes no images, audio or video", "unsupported_value");
    type.one_of({"text", "input_text", "output_text"});
    text += part["text"].text();
  }
  return text;
}

// Data files have many forms of a message, and a request only OpenAI's.
Json read_message(const Field& given) {
  given["role"].one_of({"system", "developer", "user", "assistant", "tool"});
  Json message = Json::object();
  for (const auto& [key, value] : given.object().items()) {
    if (value.is_null()) continue;
    const Field field = given[key];
    if (key == "content") {
      message[key] = read_content(field);
    } else if (key == "tool_calls") {
      for (const Field& call : field.items(0, kMostValues)) message[key].push_back(read_call(call));
    } else if (key != folded(key) || key == "function_call" || key == "audio") {
      field.reject("isn't implemented. Leave it out", "unsupported_parameter");
    } else if (value.is_primitive()) {  // The others are clients' notes, such as `annotations`.
      message[key] = value;
    }
  }
  if (!message.contains("tool_calls")) given["content"].json();
  return to_message(message).json;
}

// Returns the tools' names.
std::set<std::string> read_tools(const Field& tools, Conversation& conversation) {
  std::set<std::string> names;
  for (const Field& tool : tools.items(0, kMostTools)) {
    tool["type"].one_of({"function"});
    const Field function = tool["function"], name = function["name"];
    if (name.text().empty() || !names.insert(name.text()).second)
      name.reject("should be a name that no other tool has");
    if (const Field parameters = function["parameters"]) parameters.object();
    if (const Field strict = function["strict"]) strict.flag();
    conversation.tools.push_back(tool.json());
  }
  return names;
}

void read_tool_choice(const Field& choice, const std::set<std::string>& names, ReplyRules& rules) {
  if (choice.json().is_object()) {
    choice["type"].one_of({"function"});
    const Field name = choice["function"]["name"];
    if (!names.contains(name.text())) name.reject("isn't the name of one of the tools");
    rules.calls = ReplyRules::Calls::kRequired;
    rules.tool = name.text();
    rules.parallel_calls = false;
    return;
  }
  const std::string& word = choice.one_of({"auto", "none", "required"});
  if (word == "none") rules.calls = ReplyRules::Calls::kNone;
  if (word == "required") rules.calls = ReplyRules::Calls::kRequired;
  if (word == "required" && names.empty()) choice.reject("is required, and there are no tools");
}

}  // namespace

void read_chat(KnownFields& fields, Query& query) {
  Conversation& conversation = query.conversation;
  for (const Field& message : fields["messages"].items(1, kMostValues))
    conversation.messages.push_back(read_message(message));

  std::set<std::string> names;
  if (const Field tools = fields["tools"]) names = read_tools(tools, conversation);
  query.rules.parallel_calls = fields.flag("parallel_tool_calls", true);
  if (const Field choice = fields["tool_choice"]) read_tool_choice(choice, names, query.rules);

  if (const Field arguments = fields["chat_template_kwargs"]) {
    for (const auto& [name, value] : arguments.object().items()) {
      if (!value.is_null()) conversation.arguments[name] = value;
    }
  }
  if (const Field effort = fields["reasoning_effort"]) query.reasoning_effort = effort.text();

  if (fields.flag("echo"))
    fields["echo"].reject("is implemented only for /v1/completions", "unsupported_parameter");
  if (fields.flag("logprobs")) query.alternatives = 0;
  if (const Field count = fields["top_logprobs"]; count && count.json() != 0) {
    if (!query.alternatives) count.reject("needs logprobs to be true");
    query.alternatives = count.integer(0, kMostAlternatives);
  }
}

}  // namespace weft::serve
