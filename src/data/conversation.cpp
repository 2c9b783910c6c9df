#include "data/conversation.h"

#include <algorithm>

#include "core/error.h"
#include "data/message.h"
#include "data/shape.h"

namespace weft {
namespace {

using Messages = std::vector<Message>;

Json list_in(const Json& fields, const char* field) {
  const Json list = unquoted(fields.value(field, Json()), field);
  if (!list.is_array() && !list.is_null()) {
    refuse("{} should be a list, and is a JSON {}.", field, list.type_name());
  }
  return list.is_null() ? Json::array() : list;
}

// `value` is a list of messages, one message, or the text of a message from `role`.
Messages to_messages(const Json& value, std::string_view role, std::string_view field) {
  if (value.is_object()) return {to_message(value)};
  if (!value.is_array()) return {message_from(role, text_of(value, field))};
  Messages messages;
  for (const Json& given : value) {
    Message message = to_message(given);
    if (!message.is_bare_call || messages.empty() || !messages.back().is_assistants()) {
      messages.push_back(std::move(message));
      continue;
    }
    for (const Json& call : message.json["tool_calls"])
      messages.back().json["tool_calls"].push_back(call);
    messages.back().masked |= message.masked;
  }
  return messages;
}

bool say_the_same(const Message& a, const Message& b) {
  return SortedJson(a.json) == SortedJson(b.json);
}

// A question's context as text. It may be a string, a list of passages, or any other JSON.
std::string passage_of(const Json& value) {
  if (!value.is_structured()) return text_of(value, "context");
  if (!value.is_array() || !std::ranges::all_of(value, &Json::is_string)) return spaced_json(value);
  std::string text;
  for (const Json& passage : value) text += (text.empty() ? "" : "\n\n") + passage_of(passage);
  return text;
}

// What comes before the reply.
Messages prompt_of(const Json& fields) {
  if (fields.contains("messages")) return to_messages(list_in(fields, "messages"), "", "");
  Messages messages;
  for (const Json& exchange : list_in(fields, "history")) {
    if (exchange.is_object()) {
      messages.push_back(to_message(exchange));
      continue;
    }
    if (!exchange.is_array() || exchange.size() != 2) {
      refuse("history should be a list of [question, answer] pairs.");
    }
    messages.push_back(message_from("user", text_of(exchange[0], "history")));
    messages.push_back(message_from("assistant", text_of(exchange[1], "history")));
  }
  for (const char* field : {"instruction", "prompt", "question"}) {
    if (fields.contains(field))
      std::ranges::move(to_messages(fields[field], "user", field), std::back_inserter(messages));
  }
  for (const char* field : {"input", "context"}) {
    const Json given = fields.value(field, Json(""));
    if (given.is_array() && !given.empty() && given[0].contains("role")) {
      const Messages earlier = to_messages(given, "", field);
      messages.insert(messages.begin(), earlier.begin(), earlier.end());
      continue;
    }
    const std::string passage = passage_of(given);
    // A prompt was often built from the other columns, and then contains their text already.
    const auto quotes_it = [&](const Message& message) {
      return message.json["content"].get_ref<const std::string&>().find(passage) !=
             std::string::npos;
    };
    if (passage.empty() || (fields.contains("prompt") && std::ranges::any_of(messages, quotes_it)))
      continue;
    if (messages.empty() || messages.back().json["role"] != "user")
      messages.push_back(message_from("user", ""));
    auto& content = messages.back().json["content"].get_ref<std::string&>();
    content += (content.empty() ? "" : "\n") + passage;
  }
  return messages;
}

Json tools_of(const Json& fields) {
  Json tools;
  for (const Json& tool : list_in(fields, "tools")) {
    const Json given = unquoted(tool, "a tool");
    if (!given.is_object()) refuse("a tool should be an object with a name.");
    // ShareGPT's tools have no wrapper.
    const bool bare = !given.contains("type") && !given.contains("function");
    tools.push_back(bare ? Json{{"type", "function"}, {"function", given}} : given);
  }
  return tools;
}

Json arguments_of(const Json& fields) {
  constexpr const char* kField = "chat_template_kwargs";
  const Json given = unquoted(fields.value(kField, Json()), kField);
  if (!given.is_object() && !given.is_null())
    refuse("{} should be an object, and is a JSON {}.", kField, given.type_name());
  Json arguments;
  for (const auto& [name, value] : given.items()) {
    if (!value.is_null()) arguments[name] = value;  // Parquet gives each row the keys of all.
  }
  return arguments;
}

// A conversation, and the first of its messages that may be learned.
struct Side {
  Messages messages;
  size_t first_learned = 0;
};

// A pair may give each side's whole conversation, and then the reply starts where they differ.
Side whole_side(Messages messages, const Json& pair, const std::string& side) {
  // A plain-text prompt beside them is only a title.
  if (pair.value("prompt", Json()).is_array()) {
    const Messages prompt = to_messages(pair["prompt"], "", "");
    if (std::ranges::mismatch(prompt, messages, say_the_same).in1 != prompt.end())
      refuse("{} is a whole conversation, and doesn't begin with the prompt's messages.", side);
  }
  const char* name = side == "chosen" ? "rejected" : "chosen";
  const Messages other = to_messages(pair.at(name), "assistant", name);
  const size_t parting =
      std::ranges::mismatch(messages, other, say_the_same).in1 - messages.begin();
  const size_t last = messages.size() - 1;
  return {std::move(messages), std::min(parting, last)};
}

// A `reasoning` column may be just an on/off switch, or repeat the reasoning that the reply has.
void add_reasoning(const Json& given, Message& reply, std::vector<std::string>& unused) {
  const std::string reasoning = passage_of(given);
  if (reasoning.empty()) return;
  if (truth_of(given).has_value() || reply.json.contains("reasoning_content") ||
      reply.json["content"].get_ref<const std::string&>().find("</think>") != std::string::npos) {
    unused.emplace_back("the column reasoning, where it is a switch or the reply has its own");
  } else {
    reply.json["reasoning_content"] = reasoning;
  }
}

// Some pairs keep the chosen conversation in `messages`, including its reply.
void drop_chosen_reply(const Json& pair, Messages& prompt) {
  const Messages chosen = to_messages(pair["chosen"], "assistant", "chosen");
  if (chosen.size() < prompt.size() &&
      std::equal(chosen.rbegin(), chosen.rend(), prompt.rbegin(), say_the_same))
    prompt.resize(prompt.size() - chosen.size());
}

Side side_of(const Json& fields, const std::string& reply, std::vector<std::string>& unused) {
  if (!fields.contains(reply)) return {prompt_of(fields)};
  Messages replies = to_messages(fields[reply], "assistant", reply);
  if (replies.empty()) refuse("{} has no messages.", reply);
  if (!replies[0].is_assistants() && reply != "completion")
    return whole_side(std::move(replies), fields, reply);
  add_reasoning(fields.value("reasoning", Json("")), replies.back(), unused);

  Side side{prompt_of(fields)};
  if (fields.contains("chosen")) drop_chosen_reply(fields, side.messages);
  if (reply != "completion" || !fields.contains("history"))
    side.first_learned = side.messages.size();
  std::ranges::move(replies, std::back_inserter(side.messages));
  return side;
}

// ms-swift writes a pair as a good conversation and a rejected reply, which takes the place of
// everything after the user's last message.
Json with_chosen_side(Json pair) {
  if (pair.contains("completion")) {
    pair["chosen"] = Json(pair["completion"]);
    return pair;
  }
  Json messages = list_in(pair, "messages");
  const Messages rejected = to_messages(pair["rejected"], "assistant", "rejected");
  auto reply = messages.begin();
  if (rejected.empty() || rejected[0].is_assistants()) {
    reply = messages.end();
    while (reply != messages.begin() && to_message(reply[-1]).json["role"] != "user") --reply;
  }
  if (reply == messages.end()) refuse("the record has a rejected reply, and no chosen one.");
  pair["chosen"] = Json::array_t(reply, messages.end());
  pair["messages"] = Json::array_t(messages.begin(), reply);
  return pair;
}

}  // namespace

Conversation to_conversation(const Json& fields, const std::string& reply,
                             std::vector<std::string>& unused) {
  const bool lacks_chosen = fields.contains("rejected") && !fields.contains("chosen");
  auto [messages, first_learned] = lacks_chosen ? side_of(with_chosen_side(fields), reply, unused)
                                                : side_of(fields, reply, unused);
  if (messages.empty()) refuse("the conversation has no messages.");

  Conversation conversation{.tools = tools_of(fields), .arguments = arguments_of(fields)};
  const auto add = [&](Message& message, bool learned) {
    conversation.messages.push_back(std::move(message.json));
    conversation.learned.push_back(learned);
  };
  const std::string system = text_of(fields.value("system", Json("")), "system");
  if (!system.empty() && messages[0].json["role"] != "system") {
    Message opening = message_from("system", system);
    add(opening, false);
  } else if (!system.empty() && messages[0].json["content"] != system) {
    unused.emplace_back("the column system, where the messages have their own");
  }
  for (size_t i = 0; i < messages.size(); ++i) {
    // A greeting that opens the conversation follows no prompt, so no model ever generates it.
    const bool wanted = messages[i].is_assistants() && i >= first_learned && !messages[i].masked;
    const bool opens = conversation.messages.empty();
    if (opens && messages.size() == 1 && messages[i].is_assistants())
      refuse("the reply has no prompt.");
    if (opens && wanted) unused.emplace_back("a reply with no message before it, but as context");
    add(messages[i], wanted && !opens);
  }
  return conversation;
}

}  // namespace weft
