#pragma once

// Finds the assistant's turns in a rendered conversation, from the tags on its bytes.

#include <span>

#include "text/jinja/text.h"
#include "text/tokenizer.h"

namespace weft {

constexpr jinja::Tags kFromReply = jinja::kFirstFreeTag;        // A string of the assistant's.
constexpr jinja::Tags kFromPrompt = jinja::kFirstFreeTag << 1;  // Any other message's, or a tool's.

// The longest runs of bytes that have one of `tags`.
std::vector<ByteRange> runs_with(jinja::Tags tags, const jinja::Text& text);

// What a template wrote for one message of the assistant's.
struct Turn {
  ByteRange whole;
  ByteRange reply;  // From the first of the message's own bytes to the last; may be empty.
  bool is_exact;    // Otherwise `whole` runs from the message before to the message after.
};
std::vector<Turn> find_turns(const jinja::Text& text);

// How a template frames a reply.
struct ReplyFrame {
  std::string header;            // What comes before it, and is not learned.
  std::vector<int32_t> end_ids;  // The tokens that end it, and are.
};

// The bytes of a turn that the model should learn to write.
ByteRange learned_part(const Turn& turn, const ReplyFrame& frame, const jinja::Text& text,
                       const Tokenizer::Located& tokens);

}  // namespace weft
