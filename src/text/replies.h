#pragma once

// Finds the assistant's turns in a rendered conversation, from the tags on its bytes.

#include <span>

#include "text/chat_renderer.h"
#include "text/tokenizer.h"

namespace weft {

constexpr jinja::Tags kFromReply = jinja::kFirstFreeTag;  // Text from the assistant's messages.
// Text from other messages and tools.
constexpr jinja::Tags kFromPrompt = jinja::kFirstFreeTag << 1;

// The longest runs of bytes that have one of `tags`.
std::vector<ByteRange> runs_with(jinja::Tags tags, const jinja::Text& text);

// The ranges that messages and tools wrote, and not the template.
inline std::vector<ByteRange> message_ranges(const jinja::Text& text) {
  return runs_with(kFromReply | kFromPrompt, text);
}

// How a template frames a reply.
struct ReplyFrame {
  std::string header;            // The text before a reply. It is not learned.
  std::vector<int32_t> end_ids;  // The tokens that end a reply. They are learned.
  std::vector<int32_t> markers;  // Tokens such as <|User|> that stand between messages.

  void add_end(int32_t id);
};
ReplyFrame find_frame(const ChatRenderer& renderer, const Tokenizer& tokenizer);

// [tokens]: 1 in the assistant's turns, except their headers, or in the generation blocks if the
// template has those.
std::vector<uint8_t> assistant_mask(const jinja::Text& text, const Tokenizer::Located& tokens,
                                    const ReplyFrame& frame, bool last_turn_only);

}  // namespace weft
