#include "text/replies.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "text/utf8.h"

namespace weft {
namespace {

using jinja::Text;

// What a template wrote for one message of the assistant's.
struct Turn {
  ByteRange whole;
  ByteRange reply;  // From the first of the message's own bytes to the last; may be empty.
  bool is_exact;    // Otherwise `whole` runs from the message before to the message after.
};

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

// The end of the longest match between `opening` and a prefix of `header`. A template may open its
// last turn differently from the earlier ones, so the match may stop after any line or marker.
std::optional<size_t> end_of_header(std::string_view opening, std::string_view header) {
  ByteRange best;
  for (size_t at = 0; at + best.size() < opening.size() && best.size() < header.size(); ++at) {
    size_t same = std::ranges::mismatch(header, opening.substr(at)).in1 - header.begin();
    if (same < header.size()) same = header.substr(0, same).find_last_of("\n>]:") + 1;
    if (same > best.size()) best = {at, at + same};
  }
  return best.size() > 0 ? std::optional(best.end) : std::nullopt;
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

// The bytes of a turn that the model should learn to write.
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

// The ascending ranges of `text` that are learned.
std::vector<ByteRange> learned_ranges(const Text& text, const Tokenizer::Located& tokens,
                                      const ReplyFrame& frame, bool last_turn_only) {
  std::vector<ByteRange> ranges = runs_with(jinja::kGenerated, text);
  // Transformers' mask ends with the first token of a block's last character.
  for (ByteRange& range : ranges) range.end = utf8::previous(text.bytes(), range.end) + 1;
  if (!ranges.empty() && !last_turn_only) return ranges;
  const std::vector<Turn> turns = find_turns(text);
  if (ranges.empty()) {
    for (const Turn& turn : turns) ranges.push_back(learned_part(turn, frame, text, tokens));
  }
  if (last_turn_only && !ranges.empty()) {
    const size_t begin = turns.empty() ? ranges.back().begin : turns.back().whole.begin;
    for (ByteRange& range : ranges) range.begin = std::clamp(begin, range.begin, range.end);
  }
  return ranges;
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

void ReplyFrame::add_end(int32_t id) {
  if (std::ranges::count(end_ids, id) == 0) end_ids.push_back(id);
}

// The header is what add_generation_prompt adds, or else what opens the reply in a trial
// conversation. The first special token after a reply ends a turn.
ReplyFrame find_frame(const ChatRenderer& renderer, const Tokenizer& tokenizer) {
  ReplyFrame frame;
  Json messages = Json::array({{{"role", "user"}, {"content", "Question"}}});
  const std::string without = renderer.attempt(messages, {}, false).bytes();
  const std::string with = renderer.attempt(messages, {}, true).bytes();
  size_t same = std::ranges::mismatch(with, without).in1 - with.begin();
  // Some templates end with the end token in place of the header, and the two may start alike.
  for (const ByteRange place : tokenizer.encode_located(with, {}).places) {
    if (place.begin < same && same < place.end && same < without.size()) same = place.begin;
  }
  frame.header = with.substr(same);

  const Json answer = {{"role", "assistant"}, {"content", "Answer"}};
  messages = Json::array({messages[0], answer, messages[0], answer});
  const Text text = renderer.attempt(messages, {}, false);
  const auto [ids, places] = tokenizer.encode_located(text.bytes(), {});
  for (const auto& [whole, reply, is_exact] : find_turns(text)) {
    if (frame.header.empty() && is_exact) {
      frame.header = text.bytes().substr(whole.begin, reply.begin - whole.begin);
    }
    for (size_t i = 0; i < ids.size() && places[i].begin <= whole.end; ++i) {
      if (places[i].end <= reply.end || !tokenizer.is_special(ids[i])) continue;
      frame.add_end(ids[i]);
      break;
    }
  }
  frame.header.erase(0, jinja::skip_python_spaces(frame.header, 0));
  if (tokenizer.eos()) frame.add_end(*tokenizer.eos());

  const size_t first_message = skip(text, 0, text.size(), kFromPrompt, 0);
  for (size_t i = 0; i < ids.size(); ++i) {
    const std::string_view token = tokenizer.token(ids[i]);
    if (places[i].begin > first_message && (token.starts_with('<') || token.starts_with('[')))
      frame.markers.push_back(ids[i]);
  }
  return frame;
}

std::vector<uint8_t> assistant_mask(const Text& text, const Tokenizer::Located& tokens,
                                    const ReplyFrame& frame, bool last_turn_only) {
  const auto& places = tokens.places;
  std::vector<uint8_t> mask(places.size());
  for (const ByteRange range : learned_ranges(text, tokens, frame, last_turn_only)) {
    size_t i = std::ranges::upper_bound(places, range.begin, {}, &ByteRange::end) - places.begin();
    for (; range.size() > 0 && i < places.size() && places[i].begin < range.end; ++i) {
      mask[i] = 1;
      if (places[i].end >= range.end) break;
    }
  }
  return mask;
}

}  // namespace weft
