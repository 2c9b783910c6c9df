#include "text/pre_tokenizer.h"

#include <algorithm>

namespace weft {
namespace {

using Split = PreTokenizer::Split;
using MarkSpaces = PreTokenizer::MarkSpaces;

// None of these looks behind, none matches across the end of a word or number, and the
// matches of each cover any text.
constexpr std::string_view kLocalPatterns[] = {kGpt2Words,   kQwen2Words,  kQwen35Words,
                                               kLlama3Words, kTekkenWords, kO200kWords};

// Whether two neighbouring stretches, each a match or the text between two, make one word.
bool joins(Split::Behavior behavior, bool left_matches, bool right_matches) {
  switch (behavior) {
    case Split::kMergedWithPrevious:
      return !left_matches && right_matches;
    case Split::kMergedWithNext:
      return left_matches && !right_matches;
    case Split::kContiguous:
      return left_matches == right_matches;
    default:
      return false;
  }
}

template <class Use>
void apply(const Split& step, TextPiece piece, const Use& use) {
  ByteRange word;
  bool word_matches = false;
  const auto end_word = [&] {
    const bool removed = word_matches && step.behavior == Split::kRemoved;
    if (word.size() > 0 && !removed) use(piece.slice(word.begin, word.end));
    word.begin = word.end;
  };
  const auto add_stretch = [&](size_t end, bool matches) {
    if (!joins(step.behavior, word_matches, matches)) end_word();
    word.end = end;
    word_matches = matches;
  };
  step.pattern.for_each_match(piece.text, [&](ByteRange match) {
    if (match.begin > word.end) add_stretch(match.begin, step.invert);
    add_stretch(match.end, !step.invert);
  });
  if (word.end < piece.text.size()) add_stretch(piece.text.size(), step.invert);
  end_word();
}

template <class Use>
void apply(const MarkSpaces& step, TextPiece piece, const Use& use) {
  const std::string_view text = piece.text;
  const bool wants_prefix = step.prefix == MarkSpaces::kAlways
                                ? piece.start != Start::kContinued
                                : step.prefix == MarkSpaces::kFirst && piece.start == Start::kText;
  Rewrite out(piece);
  if (wants_prefix && text[0] != ' ' && !text.starts_with(step.mark)) out.replace(0, 0, step.mark);
  for (size_t at = text.find(' '); at != std::string_view::npos; at = text.find(' ', at + 1)) {
    out.replace(at, at + 1, step.mark);
  }
  use(out.finish());
}

}  // namespace

void PreTokenizer::split(TextPiece piece, const std::function<void(TextPiece)>& use,
                         size_t first_step) const {
  if (first_step == steps.size()) return use(piece);
  const auto go_on = [&](TextPiece part) { split(part, use, first_step + 1); };
  std::visit([&](const auto& step) { apply(step, piece, go_on); }, steps[first_step]);
}

bool PreTokenizer::is_local() const {
  return std::ranges::all_of(steps, [&](const Step& step) {
    const auto* split = std::get_if<Split>(&step);
    if (split == nullptr) return &step == steps.data();
    const std::string& source = split->pattern.source();
    if (std::ranges::count(kLocalPatterns, source) > 0)
      return split->behavior == (split->invert ? Split::kRemoved : Split::kIsolated);
    if (split->invert || split->behavior == Split::kRemoved) return false;
    if (split->pattern.is_literal()) return source == " " || source == "▁";
    return source == kDigit;
  });
}

}  // namespace weft
