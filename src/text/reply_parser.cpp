#include "text/reply_parser.h"

#include <utility>

#include "text/utf8.h"

namespace weft {

ReplyParts& ReplyParts::operator+=(const ReplyParts& more) {
  reasoning += more.reasoning;
  content += more.content;
  tool_calls.insert(tool_calls.end(), more.tool_calls.begin(), more.tool_calls.end());
  return *this;
}

ReplyParser::ReplyParser(ReplyFormat format)
    : format_(std::move(format)),
      tools_(format_.tools ? Tool::list(*format_.tools) : std::vector<Tool>()),
      part_(format_.starts_in_reasoning ? Part::kReasoning : Part::kContent),
      skips_space_(format_.reasoning != nullptr) {}

ReplyParts ReplyParser::push(std::string_view piece) {
  constexpr size_t kShortCall = 512;
  held_ += piece;
  if (held_.size() < retry_size_) return {};
  ReplyParts parts = release(false);
  // An unfinished call is read again from its start, so a long one waits until it has grown.
  retry_size_ = held_.size() > kShortCall ? held_.size() + held_.size() / 8 : 0;
  return parts;
}

ReplyParts ReplyParser::finish() {
  ReplyParts parts = release(true);
  if (part_ == Part::kContent && !skips_space_) parts.content += space_;
  space_.clear();
  return parts;
}

ReplyParts ReplyParser::release(bool is_last) {
  const size_t whole = held_.size() - (is_last ? 0 : utf8::unfinished_size(held_));
  const std::string_view text = std::string_view(held_).substr(0, whole);
  ReplyParts parts;
  size_t at = 0;
  while (at < text.size()) {
    if (is_blank(text[at])) {
      at_line_start_ |= text[at] == '\n';
      if (!skips_space_) space_ += text[at];
      ++at;
      continue;
    }
    TextCursor cursor{text, at};
    const std::optional<Part> next = read_tag(cursor);
    std::vector<ToolCall> calls = next ? std::vector<ToolCall>() : read_calls(cursor);
    if (cursor.ran_out && !is_last) break;

    skips_space_ = at_line_start_ = next || !calls.empty();
    at_start_ = false;
    if (next) {
      part_ = *next;
      space_ = has_text(part_) ? "\n\n" : "";
    } else if (!calls.empty()) {
      parts += {.tool_calls = std::move(calls)};
    } else {
      std::string& part = part_ == Part::kReasoning ? parts.reasoning : parts.content;
      part += std::exchange(space_, {});
      part += text[cursor.at++];
      has_text(part_) = true;
    }
    at = cursor.at;
  }
  held_.erase(0, at);
  return parts;
}

// Returns the part that follows the tag.
std::optional<ReplyParser::Part> ReplyParser::read_tag(TextCursor& cursor) const {
  if (format_.reasoning == nullptr) return {};
  const ReasoningTags& tags = *format_.reasoning;
  if (part_ == Part::kReasoning)
    return cursor.take_exactly(tags.close) ? std::optional(Part::kContent) : std::nullopt;
  // A reply in gpt-oss's format is any number of messages. Others can reason only at their start.
  const bool has_messages = !tags.answer.empty();
  if ((at_start_ || has_messages) && cursor.take_exactly(tags.open)) return Part::kReasoning;
  if (!has_messages) return {};
  for (const std::string_view tag : {tags.answer, tags.aside, tags.close}) {
    if (cursor.take_exactly(tag)) return Part::kContent;
  }
  return {};
}

std::vector<ToolCall> ReplyParser::read_calls(TextCursor& cursor) const {
  if (part_ == Part::kReasoning) return {};
  for (const CallFormat* format : format_.calls) {
    if (format->is_bare && !at_line_start_) continue;
    std::vector<ToolCall> calls = read_tool_calls(cursor, *format, tools_);
    if (!calls.empty()) return calls;
  }
  return {};
}

}  // namespace weft
