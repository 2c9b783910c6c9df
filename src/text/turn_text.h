#pragma once

// One of the assistant's turns as a model would generate it. A template is written to make prompts,
// so its rendering of a finished turn often isn't that: it may drop the reasoning, leave out what
// the generation prompt began, or write the earlier messages in another way.

#include "text/chat_renderer.h"
#include "text/reasoning.h"

namespace weft {

struct TurnText {
  jinja::Text prompt;  // The messages before the turn, with the generation prompt.
  jinja::Text reply;   // What follows it, and then whatever the template ends a conversation with.
  size_t said = 0;     // The bytes of `reply` up to the last that came from the message.
  bool has_calls = false;
  bool skips_reasoning = false;  // The template's arguments turn reasoning off, and it had some.
};

// `before` are the values of the messages before `turn`, and all are fitted to the template.
// Refuses a turn whose text, reasoning or calls can't be written after that prompt.
TurnText write_turn(const ChatRenderer& renderer, const std::string& reasoning_key,
                    const ReasoningTags& tags, const jinja::Items& before, const Json& turn,
                    const Json& tools, const Json& arguments);

}  // namespace weft
