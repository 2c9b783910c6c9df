#include "text/token_decoder.h"

#include "text/token_table.h"

namespace weft {

std::string TokenDecoder::bytes_of(std::string_view token, bool is_first) const {
  std::string bytes(token);
  for (const auto& [from, to] : replacements) {
    for (size_t at = bytes.find(from); at != std::string::npos; at = bytes.find(from, at)) {
      bytes.replace(at, from.size(), to);
      at += to.size();
    }
  }
  if (byte_level) bytes = bytes_spelled_by(bytes).value_or(bytes);
  if (const auto byte = byte_fallback ? byte_of_fallback_token(bytes) : std::nullopt) bytes = *byte;

  if (!is_first) return spaces_between ? " " + bytes : bytes;
  if (lead == Lead::kOneSpace && bytes.starts_with(' ')) bytes.erase(0, 1);
  if (lead == Lead::kAllSpaces) std::erase(bytes, ' ');
  return bytes;
}

}  // namespace weft
