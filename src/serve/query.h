#pragma once

// The parser of requests for completions. It needs no model.

#include <variant>

#include "grammar/reply_rules.h"
#include "infer/request.h"
#include "text/conversation.h"

namespace weft::serve {

enum class Api : uint8_t { kChat, kCompletions };

// What a client asks for. The server decides what is left empty.
struct Query {
  Api api = Api::kChat;
  std::optional<std::string> model;

  Conversation conversation;                               // Of a chat.
  std::vector<std::variant<std::string, Tokens>> prompts;  // Of a completion.
  std::optional<std::string> reasoning_effort;
  ReplyRules rules;
  bool has_response_format = false;

  int64_t samples = 1;  // For each prompt.
  Sampling sampling;
  std::optional<uint64_t> seed;
  std::optional<int64_t> max_tokens;
  std::optional<std::vector<std::string>> stops;
  Tokens stop_tokens;
  bool ignore_eos = false;

  std::optional<int32_t> alternatives;  // Set if log-probabilities are wanted.
  bool echo = false, return_token_ids = false;
  bool stream = false, usage_at_end = false, usage_in_every_chunk = false;

  bool is_chat() const { return api == Api::kChat; }
};

// `defaults` has the settings of sampling that the request leaves out.
Query parse_query(Api api, std::string_view body, const Sampling& defaults);

}  // namespace weft::serve
