#include "text/token_table.h"

#include <array>
#include <charconv>

#include "core/error.h"
#include "text/utf8.h"

namespace weft {
namespace {

// A printable Latin-1 byte stands for itself, and the 68 others take the characters from U+0100.
struct ByteAlphabet {
  std::array<std::string, 256> spelling;
  std::array<std::optional<char>, 256 + 68> byte_of;

  ByteAlphabet() {
    char32_t spare = 256;
    for (char32_t byte = 0; byte < 256; ++byte) {
      const bool printable = (byte > 0x20 && byte < 0x7F) || (byte > 0xA0 && byte != 0xAD);
      const char32_t letter = printable ? byte : spare++;
      spelling[byte] = utf8::encode(letter);
      byte_of[letter] = static_cast<char>(byte);
    }
  }
};

const ByteAlphabet& alphabet() {
  static const ByteAlphabet instance;
  return instance;
}

}  // namespace

void TokenTable::add(std::string token, int64_t id) {
  if (id < 0 || id >= kMaxTokens) {
    refuse("the token \"{}\" has the id {}, and ids go from 0 to {}", token, id, kMaxTokens - 1);
  }
  if (id >= end()) tokens_.resize(id + 1);
  tokens_[id] = storage_->emplace_back(std::move(token));
  ids_[tokens_[id]] = static_cast<int32_t>(id);
}

std::optional<int32_t> TokenTable::id_of(std::string_view token) const {
  const auto found = ids_.find(token);
  return found == ids_.end() ? std::nullopt : std::optional(found->second);
}

std::string spell_bytes(std::string_view bytes) {
  std::string token;
  for (const char byte : bytes) token += alphabet().spelling[static_cast<uint8_t>(byte)];
  return token;
}

std::optional<std::string> bytes_spelled_by(std::string_view token) {
  const auto& byte_of = alphabet().byte_of;
  std::string bytes;
  for (size_t at = 0; at < token.size(); at = utf8::next(token, at)) {
    const char32_t letter = utf8::char_at(token, at);
    if (letter >= byte_of.size() || !byte_of[letter]) return std::nullopt;
    bytes += *byte_of[letter];
  }
  return bytes;
}

std::string fallback_token(char byte) {
  return fmt::format("<0x{:02X}>", static_cast<uint8_t>(byte));
}

std::optional<char> byte_of_fallback_token(std::string_view token) {
  if (token.size() != 6 || !token.starts_with("<0x") || token[5] != '>') return std::nullopt;
  uint8_t byte = 0;
  if (std::from_chars(&token[3], &token[5], byte, 16).ptr != &token[5]) return std::nullopt;
  return static_cast<char>(byte);
}

}  // namespace weft
