#pragma once

// The tags around a reply's reasoning. Data and the text that weft shows have <think> tags, and a
// few chat formats have others.

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace weft {

// Reasoning is written as: open, padding, the text, padding, close, gap, answer.
struct ReasoningTags {
  // Those of the template that has this source.
  static const ReasoningTags& of(std::string_view source);

  std::string opening() const { return std::string(open).append(padding); }
  std::string closing() const { return std::string(padding).append(close).append(gap); }
  bool operator==(const ReasoningTags&) const = default;

  std::string_view open, close, padding, gap;
  std::string_view empty_closing;  // In place of closing(), after no reasoning at all.
  std::string_view answer;         // Begins the answer, even in a reply without reasoning.
  std::string_view aside;          // Begins a remark to the user, which `close` ends.
};

inline constexpr std::string_view kThink = "<think>", kEndThink = "</think>";
inline constexpr ReasoningTags kThinkTags{kThink, kEndThink, "\n", "\n\n", "\n</think>\n\n"};

// A text that begins with reasoning in <think> tags, of which the first may be missing.
struct ReasonedText {
  static std::optional<ReasonedText> of(std::string_view text);

  std::string_view block;      // The reasoning with its tags, and the space after them.
  std::string_view reasoning;  // Without tags or the space around it.
  std::string_view answer;
};

// Rewrites a reply with <think> tags in place of a format's own, piece by piece.
class ThinkTagWriter {
 public:
  explicit ThinkTagWriter(const ReasoningTags& own);

  // Holds back an end that may be the start of a tag, until more follows or `is_last`.
  std::string push(std::string_view piece, bool is_last = false);

 private:
  std::vector<std::pair<std::string, std::string>> replacements_;
  std::string held_;
};

// Without the space at either end, as Python's strip() gives it.
std::string_view stripped(std::string_view text);

}  // namespace weft
