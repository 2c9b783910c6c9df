#include "core/shell.h"

#include <fmt/core.h>

#include <algorithm>

namespace weft {

std::string shell_word(std::string_view text) {
  const auto is_safe = [](unsigned char c) {
    return std::isalnum(c) || std::string_view("-_./:,=@+").find(c) != std::string::npos;
  };
  const auto is_odd = [](unsigned char c) { return c < ' ' || c == 127 || c == '\''; };
  if (!text.empty() && std::ranges::all_of(text, is_safe)) return std::string(text);
  if (std::ranges::none_of(text, is_odd)) return fmt::format("'{}'", text);
  std::string word = "$'";
  for (const unsigned char c : text) {
    word += is_odd(c) || c == '\\' ? fmt::format("\\x{:02x}", c) : std::string(1, c);
  }
  return word + "'";
}

}  // namespace weft
