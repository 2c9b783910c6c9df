#pragma once

#include <array>
#include <bitset>
#include <span>
#include <utility>

#include "text/token_table.h"

namespace weft {

struct BpeOptions {
  bool byte_level = false;         // A word starts as bytes, and otherwise as characters.
  bool byte_fallback = false;      // An unknown character becomes the tokens of its bytes.
  bool ignore_merges = false;      // A word that is in the vocabulary is that one token.
  bool fuse_unknown = false;       // Unknown characters in a row make one token.
  std::optional<int32_t> unknown;  // Without it, they are dropped.
};

// Byte-pair encoding of one word, in O(n log n).
class Bpe {
 public:
  using Pair = std::pair<std::string_view, std::string_view>;
  struct Token {
    int32_t id;
    uint32_t end;  // The offset in the word where its bytes end.
  };

  Bpe() = default;
  // Earlier merges are applied first. Refuses one whose parts or result aren't in the vocabulary.
  Bpe(TokenTable vocabulary, std::span<const Pair> merges, BpeOptions options);

  const TokenTable& vocabulary() const { return vocabulary_; }
  const BpeOptions& options() const { return options_; }
  std::vector<Pair> merges() const;  // In their order.

  // Valid until this thread's next call.
  std::span<const Token> encode(std::string_view word) const;

  // Whether no merge can cross `at`, so that the two sides of the word can be encoded separately.
  bool separates(std::string_view word, size_t at) const;

 private:
  struct Merge {
    uint64_t pair = ~uint64_t{0};  // All ones in an empty slot.
    uint32_t rank = 0;
    int32_t id = 0;
  };

  size_t slot_of(uint64_t pair) const;
  const Merge* find_merge(int32_t left, int32_t right) const;
  std::optional<int32_t> id_of_unit(std::string_view unit) const;
  void start(std::string_view word, std::vector<Token>& tokens) const;
  void merge(std::vector<Token>& tokens) const;
  void append_part(std::string_view word, size_t begin, size_t end, std::vector<Token>& out) const;

  TokenTable vocabulary_;
  BpeOptions options_;
  std::array<std::optional<int32_t>, 256> single_byte_ids_, fallback_ids_;
  std::vector<Merge> merges_;       // Open addressing; the size is a power of two.
  std::bitset<1 << 16> junctions_;  // The pairs of bytes that meet in some merge.
  uint32_t serial_ = 0;             // Tells this object's cached words from another's.
};

}  // namespace weft
