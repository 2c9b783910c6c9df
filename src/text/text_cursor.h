#pragma once

#include <string_view>

namespace weft {

inline bool is_blank(char letter) {
  return letter == ' ' || letter == '\n' || letter == '\t' || letter == '\r';
}

// A place in a text that is still growing. What a reader finds there is final unless `ran_out`.
struct TextCursor {
  std::string_view text;
  size_t at = 0;
  bool ran_out = false;  // Something has looked past the end.

  bool at_end() {
    ran_out |= at >= text.size();
    return at >= text.size();
  }
  char peek() { return at_end() ? '\0' : text[at]; }

  void skip_blanks() {
    while (is_blank(peek())) ++at;
  }

  bool take_exactly(std::string_view word) {
    const std::string_view rest = text.substr(at);
    ran_out |= rest.size() < word.size() && word.starts_with(rest);
    if (!rest.starts_with(word)) return false;
    at += word.size();
    return true;
  }

  // Takes `words` with any whitespace before them, between two tags, and in place of their own,
  // except at their end. It doesn't move if they aren't there.
  bool take(std::string_view words) {
    const size_t start = at;
    char last = ' ';
    for (const char letter : words) {
      if (!is_blank(letter)) {
        if (is_blank(last) || last == '>' || last == ']') skip_blanks();
        if (peek() != letter) {
          at = start;
          return false;
        }
        ++at;
      }
      last = letter;
    }
    return true;
  }

  // Moves to the next `word`, if no more than `most` bytes come before it.
  bool seek(std::string_view word, size_t most = std::string_view::npos / 2) {
    const std::string_view reach = text.substr(at, most + word.size());
    const size_t found = reach.find(word);
    if (found != std::string_view::npos) {
      at += found;
      return true;
    }
    ran_out |= reach.size() < most + word.size();
    return false;
  }

  std::string_view since(size_t start) const { return text.substr(start, at - start); }
};

}  // namespace weft
