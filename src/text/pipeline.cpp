#include "text/pipeline.h"

#include <algorithm>

#include "text/utf8.h"

namespace weft {
namespace {

bool overlaps(std::span<const ByteRange> ascending, ByteRange range) {
  const auto next = std::ranges::upper_bound(ascending, range.begin, {}, &ByteRange::end);
  return next != ascending.end() && next->begin < range.end;
}

void emit(int32_t id, TextPiece piece, ByteRange bytes, const Pipeline::Job& job) {
  job.ids.push_back(id);
  if (job.places != nullptr) job.places->push_back(piece.origin(bytes.begin, bytes.end));
}

// Emits the added tokens of a piece, and hands what lies between them to `use`.
template <class Use>
void take_added_tokens(const AddedTokenFinder& finder, TextPiece piece, const Pipeline::Job& job,
                       const Use& use) {
  if (finder.longest() == 0) return use(piece);
  const auto accepts = [&](const AddedToken& token, ByteRange match) {
    if (token.special && !job.parse_special) return false;
    return !std::ranges::binary_search(job.guard.tokens, token.id) ||
           !overlaps(job.guard.ranges, piece.origin(match.begin, match.end));
  };
  const auto token = [&](const AddedToken& found, ByteRange at) { emit(found.id, piece, at, job); };
  const auto text = [&](ByteRange at) { use(piece.slice(at.begin, at.end)); };
  finder.split(piece.text, {std::cref(accepts), std::cref(token), std::cref(text)});
}

// A letter or digit, then a space or a punctuation mark that can't belong to the word.
bool is_end_of_word(std::string_view text, size_t at) {
  if (utf8::is_continuation(text[at])) return false;
  const char32_t after = utf8::char_at(text, at);
  if (!utf8::is_space(after) && after != U'▁' &&
      (utf8::category(after)[0] != 'P' || after == '\'')) {
    return false;
  }
  const char before = utf8::category(utf8::char_at(text, utf8::previous(text, at)))[0];
  return before == 'L' || before == 'N';
}

}  // namespace

void Pipeline::encode(TextPiece piece, const Job& job) const {
  const std::function<void(TextPiece)> merge = [&](TextPiece word) {
    size_t begin = 0;
    for (const auto [id, end] : model.encode(word.text)) {
      emit(id, word, {std::exchange(begin, end), end}, job);
    }
  };
  const std::function<void(TextPiece)> split = [&](TextPiece normal) {
    take_added_tokens(normalized_tokens, normal, job,
                      [&](TextPiece part) { pre_tokenizer.split(part, merge); });
  };
  take_added_tokens(raw_tokens, piece, job, [&](TextPiece part) { normalizer.apply(part, split); });
}

// Normalization shrinks text less than eightfold.
size_t Pipeline::cut_reach() const {
  return 16 + std::max(raw_tokens.longest(), 8 * normalized_tokens.longest());
}

bool Pipeline::can_cut(std::string_view text, size_t at) const {
  if (!is_end_of_word(text, at) || raw_tokens.touches(text, at)) return false;

  size_t begin = at - std::min(at, cut_reach());
  size_t end = std::min(text.size(), at + cut_reach());
  while (begin < at && utf8::is_continuation(text[begin])) ++begin;
  end -= utf8::unfinished_size(text.substr(0, end));
  if (begin == at || utf8::valid_size(text.substr(begin, end - begin)) < end - begin) return false;
  std::string normal = normalizer.apply(text.substr(begin, at - begin), Start::kContinued);
  const size_t cut = normal.size();
  normal += normalizer.apply(text.substr(at, end - at), Start::kContinued);
  if (!is_end_of_word(normal, cut) || normalized_tokens.touches(normal, cut)) return false;

  // The cut is safe if the two characters fall in different words, or in one word but are never
  // merged.
  const size_t last = utf8::previous(normal, cut);
  const std::string pair = normal.substr(last, utf8::next(normal, cut) - last);
  bool apart = true;
  pre_tokenizer.split({.text = pair, .start = Start::kContinued}, [&](TextPiece word) {
    const size_t second = utf8::next(word.text, 0);
    if (second < word.text.size()) apart = model.separates(word.text, second);
  });
  return apart;
}

std::optional<size_t> Pipeline::find_cut(std::string_view text, size_t from, size_t to) const {
  if (!normalizer.is_local() || !pre_tokenizer.is_local()) return std::nullopt;
  for (size_t at = std::max<size_t>(from, 1); at < to; ++at) {
    if (can_cut(text, at)) return at;
  }
  return std::nullopt;
}

}  // namespace weft
