#pragma once

#include <bitset>
#include <functional>
#include <string>
#include <vector>

#include "text/piece.h"

namespace weft {

struct AddedToken {
  std::string text;
  int32_t id = 0;
  bool special = false;
  bool normalized = false;   // Matched after normalization, instead of before it.
  bool single_word = false;  // Not inside a word.
  bool strip_left = false;   // Takes the white space before it.
  bool strip_right = false;
};

// Finds the tokens that are taken out of a text whole, before it is split and merged.
class AddedTokenFinder {
 public:
  AddedTokenFinder() = default;
  explicit AddedTokenFinder(std::vector<AddedToken> tokens);

  struct Visitor {
    std::function<bool(const AddedToken&, ByteRange)> accepts;  // Otherwise it stays text.
    std::function<void(const AddedToken&, ByteRange)> token;
    std::function<void(ByteRange)> text;  // Never empty.
  };
  // Takes the leftmost match, and of those the longest.
  void split(std::string_view text, const Visitor& visit) const;

  // Whether a token's text starts at, ends at or runs across `at`.
  bool touches(std::string_view text, size_t at) const;
  size_t longest() const { return longest_; }

 private:
  const AddedToken* longest_prefix_of(std::string_view text) const;

  std::vector<AddedToken> tokens_;  // Sorted by text.
  std::bitset<256> first_bytes_;
  size_t longest_ = 0;
};

}  // namespace weft
