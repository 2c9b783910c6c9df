#include "text/added_tokens.h"

#include <algorithm>

#include "text/utf8.h"

namespace weft {
namespace {

bool is_word_character(char32_t letter) {
  const std::string_view kind = utf8::category(letter);
  return kind[0] == 'L' || kind[0] == 'M' || kind == "Nd" || kind == "Nl" || kind == "Pc" ||
         letter == 0x200C || letter == 0x200D;
}

bool stands_alone(std::string_view text, ByteRange match) {
  const auto word_at = [&](size_t at) { return is_word_character(utf8::char_at(text, at)); };
  return (match.begin == 0 || !word_at(utf8::previous(text, match.begin))) &&
         (match.end == text.size() || !word_at(match.end));
}

}  // namespace

AddedTokenFinder::AddedTokenFinder(std::vector<AddedToken> tokens) : tokens_(std::move(tokens)) {
  std::erase_if(tokens_, [](const AddedToken& token) { return token.text.empty(); });
  std::ranges::stable_sort(tokens_, {}, &AddedToken::text);
  for (const AddedToken& token : tokens_) {
    first_bytes_.set(static_cast<uint8_t>(token.text[0]));
    longest_ = std::max(longest_, token.text.size());
  }
}

// The answer is the last token that sorts at or before the text, if that is a prefix of it.
// Otherwise it is a prefix of what the two have in common.
const AddedToken* AddedTokenFinder::longest_prefix_of(std::string_view text) const {
  if (!first_bytes_[static_cast<uint8_t>(text[0])]) return nullptr;
  for (auto end = tokens_.end(); !text.empty();) {
    end = std::ranges::upper_bound(tokens_.begin(), end, text, {}, &AddedToken::text);
    if (end == tokens_.begin()) break;
    const AddedToken& token = end[-1];
    if (text.starts_with(token.text)) return &token;
    text = text.substr(0, std::ranges::mismatch(text, token.text).in1 - text.begin());
  }
  return nullptr;
}

void AddedTokenFinder::split(std::string_view text, const Visitor& visit) const {
  size_t done = 0;
  for (size_t at = 0; !tokens_.empty() && at < text.size();) {
    const AddedToken* token = longest_prefix_of(text.substr(at));
    if (token == nullptr) {
      ++at;
      continue;
    }
    ByteRange match{at, at + token->text.size()};
    at = match.end;
    if (!visit.accepts(*token, match) || (token->single_word && !stands_alone(text, match))) {
      continue;
    }
    if (token->strip_left && match.begin > done) {
      match.begin = done + utf8::skip_spaces_back(text.substr(done), match.begin - done);
    }
    if (token->strip_right) match.end = utf8::skip_spaces(text, std::max(match.end, done));
    if (match.begin > done) visit.text({done, match.begin});
    visit.token(*token, match);
    done = match.end;
  }
  if (done < text.size()) visit.text({done, text.size()});
}

bool AddedTokenFinder::touches(std::string_view text, size_t at) const {
  for (size_t begin = at - std::min(at, longest_); begin <= at && begin < text.size(); ++begin) {
    const AddedToken* token = longest_prefix_of(text.substr(begin));
    if (token != nullptr && begin + token->text.size() >= at) return true;
  }
  return false;
}

}  // namespace weft
