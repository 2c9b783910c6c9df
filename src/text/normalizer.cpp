#include "text/normalizer.h"

#include <utf8proc.h>

#include <algorithm>

#include "core/error.h"
#include "text/utf8.h"

namespace weft {
namespace {

constexpr size_t kMaxGrowth = 64;

bool is_ascii(char byte) { return static_cast<unsigned char>(byte) < 0x80; }

int combining_class(int32_t letter) { return utf8proc_get_property(letter)->combining_class; }

// utf8proc_map would do, but it orders a run of combining marks in quadratic time.
std::string normal_form(std::string_view text, Normalizer::Unicode form) {
  const auto options =
      static_cast<utf8proc_option_t>(UTF8PROC_STABLE | (form.compatible ? UTF8PROC_COMPAT : 0) |
                                     (form.compose ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE));
  std::vector<int32_t> letters;
  letters.reserve(text.size() + 1);
  for (size_t at = 0; at < text.size(); at = utf8::next(text, at)) {
    int32_t parts[18];  // U+FDFA has the most.
    const auto count =
        utf8proc_decompose_char(utf8::char_at(text, at), parts, std::size(parts), options, nullptr);
    letters.insert(letters.end(), parts, parts + count);
  }
  for (auto run = letters.begin(); run != letters.end();) {
    const auto marks = std::find_if(run, letters.end(), combining_class);
    run = std::find_if_not(marks, letters.end(), combining_class);
    std::ranges::stable_sort(marks, run, {}, combining_class);
  }
  letters.push_back(0);  // The bytes are written in place, and end with a zero.
  const auto size = utf8proc_reencode(letters.data(), std::ssize(letters) - 1, options);
  return {reinterpret_cast<const char*>(letters.data()), static_cast<size_t>(size)};
}

// ASCII is already normalized and never combines with what precedes it, so only non-ASCII runs need
// work.
void rewrite(Normalizer::Unicode form, TextPiece piece, Rewrite& out) {
  const std::string_view text = piece.text;
  for (size_t end = 0;;) {
    size_t begin = std::find_if_not(text.begin() + end, text.end(), is_ascii) - text.begin();
    if (begin == text.size()) return;
    end = std::find_if(text.begin() + begin, text.end(), is_ascii) - text.begin();
    if (begin > 0) --begin;
    const std::string_view run = text.substr(begin, end - begin);
    const std::string normal = normal_form(run, form);
    if (normal == run) continue;
    // The unchanged prefix keeps its offsets in the caller's text.
    const size_t same = std::ranges::mismatch(run, normal).in1 - run.begin();
    out.replace(begin + same, end, std::string_view(normal).substr(same));
  }
}

void rewrite(Normalizer::Lowercase /*step*/, TextPiece piece, Rewrite& out) {
  for (size_t at = 0; at < piece.text.size(); at = utf8::next(piece.text, at)) {
    const char32_t letter = utf8::char_at(piece.text, at);
    const char32_t lower = utf8proc_tolower(letter);
    if (lower == letter) continue;
    out.replace(at, utf8::next(piece.text, at), letter == U'İ' ? "i\u0307" : utf8::encode(lower));
  }
}

void rewrite(const Normalizer::Prepend& step, TextPiece piece, Rewrite& out) {
  if (piece.start != Start::kContinued) out.replace(0, 0, step.text);
}

void rewrite(const Normalizer::Replace& step, TextPiece piece, Rewrite& out) {
  step.pattern.for_each_match(
      piece.text, [&](ByteRange match) { out.replace(match.begin, match.end, step.text); });
}

void rewrite(Normalizer::Strip step, TextPiece piece, Rewrite& out) {
  const size_t size = piece.text.size();
  const size_t begin = step.left ? utf8::skip_spaces(piece.text, 0) : 0;
  out.replace(0, begin, "");
  if (step.right && begin < size) out.replace(utf8::skip_spaces_back(piece.text, size), size, "");
}

}  // namespace

void Normalizer::apply(TextPiece piece, const std::function<void(TextPiece)>& use) const {
  const size_t limit = kMaxGrowth * piece.text.size() + 1024;
  std::vector<Rewrite> results;
  results.reserve(steps.size());
  for (const Step& step : steps) {
    if (piece.text.empty()) return;
    Rewrite& out = results.emplace_back(piece);
    std::visit([&](const auto& kind) { rewrite(kind, piece, out); }, step);
    piece = out.finish();
    if (piece.text.size() > limit) {
      refuse("the tokenizer's normalizer makes text more than {} times as long.", kMaxGrowth);
    }
  }
  if (!piece.text.empty()) use(piece);
}

std::string Normalizer::apply(std::string_view text, Start start) const {
  std::string result;
  apply({.text = text, .start = start}, [&](TextPiece piece) { result = piece.text; });
  return result;
}

bool Normalizer::is_local() const {
  return std::ranges::all_of(steps, [](const Step& step) {
    const auto* replace = std::get_if<Replace>(&step);
    if (replace == nullptr) return !std::holds_alternative<Strip>(step);
    return replace->pattern.is_literal() && replace->pattern.source().size() == 1 &&
           !replace->text.empty();
  });
}

}  // namespace weft
