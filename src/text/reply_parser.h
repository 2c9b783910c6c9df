#pragma once

#include "text/call_reader.h"
#include "text/reply_format.h"

namespace weft {

// A reply, or what a piece of its text adds to it.
struct ReplyParts {
  std::string reasoning, content;
  std::vector<ToolCall> tool_calls;

  ReplyParts& operator+=(const ReplyParts& more);
  bool operator==(const ReplyParts&) const = default;
};

// Splits the text of a reply into its parts as it is generated. The text is the model's own, as
// ReplyText gives it: with its special tokens and its own reasoning tags, and without its end
// token. The parts don't depend on where the text is cut into pieces, and never split a character.
// The whitespace around reasoning and calls is dropped.
class ReplyParser {
 public:
  explicit ReplyParser(ReplyFormat format);

  // Returns what is now certain. A call comes whole, once it has ended.
  ReplyParts push(std::string_view piece);
  // Returns what was held back. A call that is cut off or malformed is content.
  ReplyParts finish();

 private:
  enum class Part : uint8_t { kReasoning, kContent };

  ReplyParts release(bool is_last);
  std::optional<Part> read_tag(TextCursor& cursor) const;
  std::vector<ToolCall> read_calls(TextCursor& cursor) const;
  bool& has_text(Part part) { return has_text_[static_cast<size_t>(part)]; }

  ReplyFormat format_;
  std::vector<Tool> tools_;
  std::string held_;
  size_t retry_size_ = 0;  // `held_` is read again when it has this size.
  Part part_;
  std::array<bool, 2> has_text_{};  // [parts]
  std::string space_;               // Whitespace that is kept if more of the same part follows.
  bool skips_space_;
  bool at_start_ = true, at_line_start_ = true;
};

}  // namespace weft
