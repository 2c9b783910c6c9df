#include "grammar/vocabulary.h"

#include <algorithm>

#include "text/utf8.h"

namespace weft::grammar {
namespace {

std::vector<std::string> token_bytes(const Tokenizer& tokenizer) {
  constexpr char kMark = Vocabulary::kSpecialMark;
  std::vector<std::string> tokens(tokenizer.size());
  for (int32_t id = 0; id < tokenizer.size(); ++id) {
    std::string bytes = tokenizer.bytes(id);
    if (bytes.empty() || bytes.find(kMark) != std::string::npos) continue;
    tokens[id] = tokenizer.is_special(id) ? kMark + bytes + kMark : std::move(bytes);
  }
  return tokens;
}

// Zero if the token isn't plain.
int count_plain_chars(std::string_view bytes) {
  if (utf8::valid_size(bytes) < bytes.size()) return 0;
  int chars = 0;
  for (size_t at = 0; at < bytes.size(); at = utf8::next(bytes, at), ++chars) {
    if (!contains(Vocabulary::plain_chars(), utf8::char_at(bytes, at))) return 0;
  }
  return chars <= Vocabulary::kMaxPlainChars ? chars : 0;
}

}  // namespace

const CharSet& Vocabulary::plain_chars() {
  // The last two end a line, so a pattern's dot doesn't match them.
  static const CharSet kPlain =
      complement({{0, 0x1F}, {'"', '"'}, {'<', '<'}, {'\\', '\\'}, {0x2028, 0x2029}});
  return kPlain;
}

Vocabulary::Vocabulary(const Tokenizer& tokenizer) : Vocabulary(token_bytes(tokenizer)) {}

Vocabulary::Vocabulary(std::vector<std::string> tokens)
    : tokens_(std::move(tokens)),
      plain_masks_(kMaxPlainChars + 1, std::vector<uint32_t>(mask_words())) {
  std::vector<int32_t> plain, other;
  for (int32_t id = 0; id < std::ssize(tokens_); ++id) {
    const std::string& bytes = tokens_[id];
    if (bytes.empty() || bytes.size() > kMaxTokenBytes) continue;
    if (bytes[0] == kSpecialMark) special_.push_back(id);
    const int chars = count_plain_chars(bytes);
    (chars > 0 ? plain : other).push_back(id);
    if (chars > 0) plain_masks_[chars][id / 32] |= 1U << (id % 32);
  }
  for (int chars = 1; chars <= kMaxPlainChars; ++chars) {
    for (size_t i = 0; i < mask_words(); ++i) plain_masks_[chars][i] |= plain_masks_[chars - 1][i];
  }
  plain_ = make_trie(std::move(plain));
  other_ = make_trie(std::move(other));
}

TokenTrie Vocabulary::make_trie(std::vector<int32_t> ids) const {
  std::ranges::sort(ids, {}, [&](int32_t id) { return bytes(id); });
  TokenTrie trie;
  std::vector<size_t> path;  // The entries of the last token.
  const auto shorten_path = [&](size_t depth) {
    for (; path.size() > depth; path.pop_back())
      trie.entries[path.back()].end = static_cast<int32_t>(trie.entries.size());
  };
  std::string_view last;
  for (const int32_t id : ids) {
    const std::string_view token = bytes(id);
    // A token with the same bytes as the last gets an entry beside that one's.
    const size_t shared = std::ranges::mismatch(token, last).in1 - token.begin();
    shorten_path(std::min(shared, token.size() - 1));
    while (path.size() < token.size()) {
      const size_t depth = path.size();
      path.push_back(trie.entries.size());
      trie.entries.push_back(
          {.depth = static_cast<uint16_t>(depth), .byte = static_cast<uint8_t>(token[depth])});
    }
    trie.entries.back().token = id;
    last = token;
  }
  shorten_path(0);
  return trie;
}

std::string Vocabulary::marked(std::string_view text) const {
  std::string result;
  while (!text.empty()) {
    std::string_view longest;
    for (const int32_t id : special_) {
      const std::string_view token = bytes(id);
      if (token.size() > longest.size() && text.starts_with(token.substr(1, token.size() - 2)))
        longest = token;
    }
    result += longest.empty() ? text.substr(0, 1) : longest;
    text.remove_prefix(longest.empty() ? 1 : longest.size() - 2);
  }
  return result;
}

}  // namespace weft::grammar
