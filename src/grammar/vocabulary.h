#pragma once

#include <string>

#include "grammar/automaton.h"
#include "text/tokenizer.h"

namespace weft::grammar {

// Tokens by their bytes, in the order of a depth-first walk.
struct TokenTrie {
  struct Entry {
    int32_t token = -1;  // The one that ends here, if any.
    int32_t end = 0;     // Of the entries below this one.
    uint16_t depth = 0;  // How many bytes come before its own.
    uint8_t byte = 0;
  };

  std::vector<Entry> entries;
};

// A tokenizer's tokens, arranged for making masks. Most tokens are plain: short, and of characters
// that mean nothing in a JSON string or a tag. Inside a string, their part of a mask depends only
// on how many characters may still come, so it is made in advance.
class Vocabulary {
 public:
  static constexpr int kMaxPlainChars = 32;
  static constexpr size_t kMaxTokenBytes = 1024;  // A longer token is never allowed.
  // A special token's bytes stand between two of these, which no UTF-8 has. So a grammar can ask
  // for the token, and it can't be part of any text.
  static constexpr char kSpecialMark = '\xFF';
  static const CharSet& plain_chars();

  explicit Vocabulary(const Tokenizer& tokenizer);
  // From each token's bytes. A token without any is never allowed.
  explicit Vocabulary(std::vector<std::string> tokens);

  size_t mask_words() const { return (tokens_.size() + 31) / 32; }
  std::string_view bytes(int32_t token) const { return tokens_.at(token); }
  // `text` with marks around each special token in it.
  std::string marked(std::string_view text) const;

  const TokenTrie& plain_tokens() const { return plain_; }
  const TokenTrie& other_tokens() const { return other_; }
  // The plain tokens of up to `chars` characters.
  std::span<const uint32_t> plain_mask(int chars) const { return plain_masks_[chars]; }

 private:
  TokenTrie make_trie(std::vector<int32_t> ids) const;

  std::vector<std::string> tokens_;
  std::vector<int32_t> special_;
  TokenTrie plain_, other_;
  std::vector<std::vector<uint32_t>> plain_masks_;  // [kMaxPlainChars + 1, mask words]
};

}  // namespace weft::grammar
