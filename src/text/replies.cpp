#include "text/replies.h"

#include <algorithm>

namespace weft {
namespace {

using jinja::Text;

// The first byte in [at, end) whose bits under `mask` aren't `bits`, or `end`.
size_t skip(const Text& text, size_t at, size_t end, jinja::Tags mask, jinja::Tags bits) {
  while (at < end && (text.tags_at(at) & mask) == bits) ++at;
  return at;
}

ByteRange reply_in(const Text& text, ByteRange whole) {
  ByteRange reply{skip(text, whole.begin, whole.end, kFromReply, 0), whole.end};
  while (reply.end > reply.begin && (text.tags_at(reply.end - 1) & kFromReply) == 0) --reply.end;
  return reply;
}

// Where the longest match with the start of `header` ends. A template may open its last turn in
// another way than the earlier ones, so the match may stop after any line or marker.
std::optional<size_t> end_of_header(std::string_view opening, std::string_view header) {
  ByteRange best;
  for (size_t at = 0; at + best.size() < opening.size() && best.size() < header.size(); ++at) {
    size_t same = std::ranges::mismatch(header, opening.substr(at)).in1 - header.begin();
    if (same < header.size()) same = header.substr(0, same).find_last_of("\n>]:") + 1;
    if (same > best.size()) best = {at, at + same};
  }
  return best.size() > 0 ? std::optional(best.end) : std::nullopt;
}

}  // namespace

std::vector<ByteRange> runs_with(jinja::Tags tags, const Text& text) {
  std::vector<ByteRange> runs;
  for (size_t at = 0; (at = skip(text, at, text.size(), tags, 0)) < text.size();) {
    const size_t begin = at;
    while (at < text.size() && (text.tags_at(at) & tags) != 0) ++at;
    runs.push_back({begin, at});
  }
  return runs;
}

std::vector<Turn> find_turns(const Text& text) {
  std::vector<Turn> turns;
  for (const ByteRange run : runs_with(jinja::kInMarkedPass, text)) {
    for (size_t at = run.begin; at < run.end; at = turns.back().whole.end) {
      const ByteRange whole{at, skip(text, at + 1, run.end, jinja::kStartsMarkedPass, 0)};
      turns.push_back({whole, reply_in(text, whole), true});
    }
  }
  if (!turns.empty()) return turns;

  // The template doesn't write the messages from a loop over them.
  for (size_t at = 0; at < text.size();) {
    const ByteRange between{at, skip(text, at, text.size(), kFromPrompt, 0)};
    const ByteRange reply = reply_in(text, between);
    if (reply.size() > 0) turns.push_back({between, reply, false});
    at = between.end + 1;
  }
  return turns;
}

ByteRange learned_part(const Turn& turn, const ReplyFrame& frame, const Text& text,
                       const Tokenizer::Located& tokens) {
  ByteRange part = turn.is_exact ? turn.whole : turn.reply;
  const std::string_view opening =
      std::string_view(text.bytes()).substr(turn.whole.begin, turn.reply.begin - turn.whole.begin);
  if (const auto end = end_of_header(opening, frame.header)) part.begin = turn.whole.begin + *end;

  // The end token may also be the first thing written after the turn.
  const size_t from = turn.reply.size() > 0 ? turn.reply.end : part.begin;
  const auto& places = tokens.places;
  for (size_t i = std::ranges::upper_bound(places, from, {}, &ByteRange::end) - places.begin();
       i < places.size() && places[i].begin <= turn.whole.end; ++i) {
    if (std::ranges::count(frame.end_ids, tokens.ids[i]) > 0) return {part.begin, places[i].end};
  }
  return part;
}

}  // namespace weft
