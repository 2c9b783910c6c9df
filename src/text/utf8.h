#pragma once

#include <string>
#include <string_view>

namespace weft::utf8 {

constexpr std::string_view kReplacement = "\xEF\xBF\xBD";  // U+FFFD

inline bool is_continuation(char byte) { return (static_cast<unsigned char>(byte) & 0xC0) == 0x80; }

// The start of the character after the one at `at`, and of the one before it.
inline size_t next(std::string_view text, size_t at) {
  do ++at;
  while (at < text.size() && is_continuation(text[at]));
  return at;
}
inline size_t previous(std::string_view text, size_t at) {
  do --at;
  while (at > 0 && is_continuation(text[at]));
  return at;
}

// The character that starts at `at`; U+FFFD if the bytes there aren't one.
char32_t char_at(std::string_view text, size_t at);
std::string encode(char32_t letter);

// The number of bytes before the first that isn't UTF-8.
size_t valid_size(std::string_view bytes);
// The number of bytes at the end that more bytes could make a character of.
size_t unfinished_size(std::string_view bytes);
// Each broken sequence becomes one U+FFFD, as Unicode recommends.
std::string repair(std::string_view bytes);

// Unicode's White_Space property.
bool is_space(char32_t letter);

// The end of the run of fitting characters that starts at `at`, and the start of that which ends
// there.
template <class Test>
size_t skip(std::string_view text, size_t at, const Test& fits) {
  while (at < text.size() && fits(char_at(text, at))) at = next(text, at);
  return at;
}
template <class Test>
size_t skip_back(std::string_view text, size_t at, const Test& fits) {
  while (at > 0 && fits(char_at(text, previous(text, at)))) at = previous(text, at);
  return at;
}
inline size_t skip_spaces(std::string_view text, size_t at) { return skip(text, at, is_space); }
inline size_t skip_spaces_back(std::string_view text, size_t at) {
  return skip_back(text, at, is_space);
}

// The general category, such as "Lu" or "Nd".
std::string_view category(char32_t letter);

}  // namespace weft::utf8
