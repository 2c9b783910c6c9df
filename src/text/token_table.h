#pragma once

#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

namespace weft {

constexpr int32_t kMaxTokens = 1 << 22;

// Tokens and their ids, both ways.
class TokenTable {
 public:
  void reserve(size_t tokens) { ids_.reserve(tokens); }
  // Refuses an id outside [0, kMaxTokens).
  void add(std::string token, int64_t id);
  // Changes what token(id) gives, and not what id_of() takes.
  void respell(int32_t id, std::string token) {
    tokens_[id] = storage_->emplace_back(std::move(token));
  }

  std::optional<int32_t> id_of(std::string_view token) const;
  // Empty for an id with no token.
  std::string_view token(int32_t id) const {
    return id >= 0 && id < end() ? tokens_[id] : std::string_view();
  }
  int32_t count() const { return static_cast<int32_t>(ids_.size()); }
  int32_t end() const { return static_cast<int32_t>(tokens_.size()); }  // Past the largest id.

 private:
  // Behind a pointer, so that the views below survive a move and can't be copied.
  std::unique_ptr<std::deque<std::string>> storage_ = std::make_unique<std::deque<std::string>>();
  std::vector<std::string_view> tokens_;
  std::unordered_map<std::string_view, int32_t> ids_;
};

// Byte-level vocabularies spell each byte as one printable character: a space is "Ġ".
std::string spell_bytes(std::string_view bytes);
std::optional<std::string> bytes_spelled_by(std::string_view token);

// Vocabularies with byte fallback have a token such as "<0x0A>" for each byte.
std::string fallback_token(char byte);
std::optional<char> byte_of_fallback_token(std::string_view token);

}  // namespace weft
