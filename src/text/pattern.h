#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>

#include "text/tokenizer.h"

namespace weft {

// What a tokenizer searches for: a literal text, or a regular expression in Oniguruma's syntax.
class TextPattern {
 public:
  static TextPattern literal(std::string text);
  // Refuses bad syntax, and the few constructs that PCRE2 would read differently.
  static TextPattern regex(std::string source);
  // A user's, in PCRE's syntax, which must match all of a text. Its `.` matches line breaks too.
  static TextPattern whole(std::string source);

  const std::string& source() const { return source_; }
  bool is_literal() const { return compiled_ == nullptr; }

  // `text` must be valid UTF-8.
  void for_each_match(std::string_view text, const std::function<void(ByteRange)>& visit) const;
  // A search that runs away is no match.
  bool matches(std::string_view text) const;

 private:
  static TextPattern compiled(std::string source, const std::string& pattern, uint32_t options);
  TextPattern(std::string source, std::shared_ptr<void> compiled)
      : source_(std::move(source)), compiled_(std::move(compiled)) {}
  std::optional<ByteRange> find(std::string_view text, size_t from) const;

  std::string source_;
  std::shared_ptr<void> compiled_;
};

}  // namespace weft
