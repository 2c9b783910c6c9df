#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace weft {

// Turns one token's spelling into the bytes that it stands for.
struct TokenDecoder {
  // What to strip from a text's first token, since the encoder put a space before it.
  enum class Lead { kNothing, kOneSpace, kAllSpaces };

  std::vector<std::pair<std::string, std::string>> replacements;
  bool byte_level = false;
  bool byte_fallback = false;
  bool spaces_between = false;
  Lead lead = Lead::kNothing;

  std::string bytes_of(std::string_view token, bool is_first) const;
};

}  // namespace weft
