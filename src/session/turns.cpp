#include "session/turns.h"

#include "core/error.h"
#include "data/message.h"
#include "text/conversation.h"
#include "text/reply_parser.h"

namespace weft {
namespace {

// It has the record's tools and template arguments, and no messages.
Conversation setting_of(const PromptRecord& record) {
  if (record.chat_settings.empty()) return {};
  const Json settings = Json::parse(record.chat_settings);
  return {.tools = settings[0], .arguments = settings[1]};
}

}  // namespace

ReplyFormat format_after(const Tokens& ids, const PromptRecord& record, const Prompter& prompter) {
  return record.is_turn ? ReplyFormat::of(prompter.chat_template(), setting_of(record), ids)
                        : ReplyFormat();
}

Json message_of(const Reply& reply, const ReplyFormat& format, const Tokenizer& tokenizer) {
  ReplyParser parser(format);
  ReplyParts parts = parser.push(tokenizer.decode(
      std::span(reply.ids).first(reply.ids.size() - (reply.finish == Finish::kEnd ? 1 : 0))));
  parts += parser.finish();
  Json message = {{"role", "assistant"}, {"content", parts.content}};
  if (!parts.reasoning.empty()) message["reasoning_content"] = parts.reasoning;
  for (const ToolCall& call : parts.tool_calls) {
    // Mistral's templates want ids of nine characters.
    const std::string id = fmt::format("call{:05}", message["tool_calls"].size());
    message["tool_calls"].push_back(
        {{"id", id},
         {"type", "function"},
         {"function", {{"name", call.name}, {"arguments", Json::parse(call.arguments)}}}});
  }
  return message;
}

Tokens ids_after(const Reply& reply, const Json& said, const Json& answers,
                 const PromptRecord& record, const Prompter& prompter) {
  const Json calls = said.value("tool_calls", Json::array());
  Json stand_in = message_from("assistant", calls.empty() ? "." : "").json;
  for (Json call : calls) {
    call["function"]["arguments"] = Json::object();
    stand_in["tool_calls"].push_back(std::move(call));
  }
  Conversation exchange = setting_of(record);
  exchange.messages = Json::array({message_from("user", ".").json, stand_in});
  std::string plain;
  size_t answered = 0;
  for (const Json& answer : answers) {
    Json message = to_message(answer).json;
    if (message["role"] == "assistant") refuse("only the model may speak as the assistant.");
    if (message["role"] == "tool" && answered < calls.size()) {
      message.emplace("tool_call_id", Json(calls[answered]["id"]));
      message.emplace("name", Json(calls[answered++]["function"]["name"]));
    }
    plain += message["content"].get<std::string>();
    exchange.messages.push_back(std::move(message));
  }
  if (!record.is_turn) return prompter.tokenizer().encode(plain, {.parse_special = false});

  exchange.learned.resize(exchange.messages.size());
  Tokens ids = prompter.chat_template().after_reply(exchange);
  if (!ids.empty() && ids.front() == reply.ids.back()) ids.erase(ids.begin());
  return ids;
}

}  // namespace weft
