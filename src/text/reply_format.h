#pragma once

// How one reply is written: its reasoning, its answer and its tool calls.

#include <span>

#include "text/chat_template.h"

namespace weft {

struct CallFormat;

// Cheap to copy. As it is made by default, it describes plain text that continues a prompt.
struct ReplyFormat {
  // That of the reply to `conversation`, for which `chat_template` gave the tokens `prompt`.
  static ReplyFormat of(const ChatTemplate& chat_template, const Conversation& conversation,
                        std::span<const int32_t> prompt);

  const ReasoningTags* reasoning = nullptr;  // Null if the reply can have no reasoning.
  bool starts_in_reasoning = false;          // The prompt has opened it.
  bool may_reason = false;  // The template knows of reasoning, and the prompt hasn't closed it.
  std::vector<const CallFormat*> calls;  // The likeliest first. None if there are no tools.
  std::shared_ptr<const Json> tools;     // The conversation's, if it has any.
};

}  // namespace weft
