#include "text/utf8.h"

#include <utf8proc.h>

#include <array>
#include <cstdint>

namespace weft::utf8 {
namespace {

struct Sequence {
  size_t fitting;  // The leading bytes that a character could start with.
  size_t needed;   // The bytes of that character.
};

// Table 3-7 of the Unicode standard.
Sequence sequence_at(std::string_view bytes, size_t at) {
  const auto lead = static_cast<uint8_t>(bytes[at]);
  if (lead < 0x80) return {1, 1};
  if (lead < 0xC2 || lead > 0xF4) return {0, 1};
  const size_t needed = lead < 0xE0 ? 2 : lead < 0xF0 ? 3 : 4;
  uint8_t least = lead == 0xE0 ? 0xA0 : lead == 0xF0 ? 0x90 : 0x80;
  uint8_t most = lead == 0xED ? 0x9F : lead == 0xF4 ? 0x8F : 0xBF;
  size_t fitting = 1;
  for (; fitting < needed && at + fitting < bytes.size(); ++fitting, least = 0x80, most = 0xBF) {
    const auto byte = static_cast<uint8_t>(bytes[at + fitting]);
    if (byte < least || byte > most) break;
  }
  return {fitting, needed};
}

}  // namespace

char32_t char_at(std::string_view text, size_t at) {
  utf8proc_int32_t letter = 0;
  const auto* bytes = reinterpret_cast<const uint8_t*>(text.data());
  return utf8proc_iterate(bytes + at, text.size() - at, &letter) > 0 ? letter : 0xFFFD;
}

std::string encode(char32_t letter) {
  std::array<uint8_t, 4> bytes{};
  return {bytes.begin(), bytes.begin() + utf8proc_encode_char(letter, bytes.data())};
}

size_t valid_size(std::string_view bytes) {
  size_t at = 0;
  while (at < bytes.size()) {
    const auto [fitting, needed] = sequence_at(bytes, at);
    if (fitting < needed) break;
    at += needed;
  }
  return at;
}

size_t unfinished_size(std::string_view bytes) {
  for (size_t size = 1; size <= 3 && size <= bytes.size(); ++size) {
    const auto [fitting, needed] = sequence_at(bytes, bytes.size() - size);
    if (fitting == size && fitting < needed) return size;
  }
  return 0;
}

std::string repair(std::string_view bytes) {
  std::string text;
  while (true) {
    const size_t valid = valid_size(bytes);
    text += bytes.substr(0, valid);
    if (valid == bytes.size()) return text;
    text += kReplacement;
    bytes.remove_prefix(valid + std::max<size_t>(1, sequence_at(bytes, valid).fitting));
  }
}

bool is_space(char32_t letter) {
  return (letter >= '\t' && letter <= '\r') || letter == 0x85 || category(letter)[0] == 'Z';
}

std::string_view category(char32_t letter) { return {utf8proc_category_string(letter), 2}; }

}  // namespace weft::utf8
