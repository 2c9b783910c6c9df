#pragma once

// Going on with a conversation from the ids that the model has sampled, which are never tokenized
// again.

#include "data/prompt_set.h"
#include "session/prompter.h"

namespace weft {

// How the reply to `ids` is written, which are the record's prompt and any earlier turns.
ReplyFormat format_after(const Tokens& ids, const PromptRecord& record, const Prompter& prompter);

// The reply as an assistant's message, with any reasoning and tool calls apart from its content.
Json message_of(const Reply& reply, const ReplyFormat& format, const Tokenizer& tokenizer);

// The ids that follow a reply: `answers`, and the start of the next reply. `said` is the reply's
// message_of(). Refuses answers that aren't messages, or that the template rejects.
Tokens ids_after(const Reply& reply, const Json& said, const Json& answers,
                 const PromptRecord& record, const Prompter& prompter);

}  // namespace weft
