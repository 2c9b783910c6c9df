#pragma once

// Builds a conversation from the fields of a record.

#include <string>
#include <vector>

#include "text/conversation.h"

namespace weft {

// `reply` names the field of the reply: "completion", "chosen" or "rejected". The assistant's turns
// are learned, unless they are masked or belong to the prompt. Anything that the conversation can't
// hold is described in `unused`.
Conversation to_conversation(const Json& fields, const std::string& reply,
                             std::vector<std::string>& unused);

}  // namespace weft
