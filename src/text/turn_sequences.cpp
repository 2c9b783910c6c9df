#include "text/turn_sequences.h"

#include <algorithm>

#include "text/replies.h"

namespace weft {

std::optional<int32_t> TurnSequences::add(const TurnText& turn) {
  const std::vector<int32_t> prompt =
      text_.encode(turn.prompt.bytes(), message_ranges(turn.prompt)).ids;
  const Tokenizer::Located reply = reply_after(prompt, turn);
  const std::optional<size_t> end = find_end(reply, turn);

  auto& [ids, learned] = sequence_for(prompt);
  // Generation blocks may keep a part of the message from being learned, or go on past its end.
  const bool has_blocks = !runs_with(jinja::kGenerated, turn.reply).empty();
  for (size_t i = 0; i < reply.ids.size(); ++i) {
    const size_t last_byte = std::max(reply.places[i].end, turn.prompt.size() + 1) - 1;
    const jinja::Tags tags = turn.reply.tags_at(last_byte - turn.prompt.size());
    const bool in_block = (tags & jinja::kGenerated) != 0;
    if (end && i > *end && !in_block) break;
    ids.push_back(reply.ids[i]);
    learned.push_back(has_blocks && !in_block && (tags & kFromReply) != 0 ? 0 : 1);
  }
  if (end) return reply.ids[*end];
  // Some templates leave the end to the next message, or have none. The model must still learn to
  // stop.
  if (stop_ids_.empty()) return {};
  ids.push_back(turn.has_calls && call_end_ ? *call_end_ : stop_ids_.front());
  learned.push_back(1);
  return ids.back();
}

void TurnSequences::complete(const jinja::Text& whole) {
  if (sequences_.empty()) return;
  const std::vector<int32_t>& all = text_.encode(whole.bytes(), message_ranges(whole)).ids;
  auto& [ids, learned] = sequences_.back();
  if (std::ranges::mismatch(ids, all).in1 != ids.end()) return;
  ids = all;
  learned.resize(ids.size());
}

// The result's byte ranges count from the start of the prompt.
Tokenizer::Located TurnSequences::reply_after(const std::vector<int32_t>& prompt,
                                              const TurnText& turn) {
  jinja::Text whole = turn.prompt;
  whole.append(turn.reply);
  const std::vector<ByteRange> ranges = message_ranges(whole);
  const auto& [ids, places] = text_.encode(whole.bytes(), ranges);
  // A reply's first characters may merge with the prompt's last, but a model can only add tokens.
  if (std::ranges::mismatch(prompt, ids).in1 != prompt.end())
    return tokenizer_.encode_located(whole.bytes(), {ranges, guarded_}, turn.prompt.size());
  return {{ids.begin() + std::ssize(prompt), ids.end()},
          {places.begin() + std::ssize(prompt), places.end()}};
}

std::optional<size_t> TurnSequences::find_end(const Tokenizer::Located& reply,
                                              const TurnText& turn) const {
  std::optional<size_t> other;
  for (size_t i = 0; i < reply.ids.size(); ++i) {
    if (reply.places[i].end <= turn.prompt.size() + turn.said) continue;
    const int32_t id = reply.ids[i];
    if (std::ranges::count(stop_ids_, id) > 0) return i;
    if (tokenizer_.is_special(id)) other = i;
  }
  // A template may end some replies with another token, but a token that closes a tool call doesn't
  // end the turn.
  return turn.has_calls || turn.said == 0 ? std::nullopt : other;
}

// Returns the sequence that is a prefix of the prompt, or else a new one, extended to the whole
// prompt.
ChatTemplate::Tokens& TurnSequences::sequence_for(const std::vector<int32_t>& prompt) {
  auto found = std::ranges::find_if(sequences_, [&](const ChatTemplate::Tokens& earlier) {
    // Compares from the end, where any difference is likely to be.
    const std::vector<int32_t>& ids = earlier.ids;
    return ids.size() <= prompt.size() &&
           std::equal(ids.rbegin(), ids.rend(), prompt.rend() - std::ssize(ids));
  });
  ChatTemplate::Tokens& sequence = found != sequences_.end() ? *found : sequences_.emplace_back();
  sequence.ids.insert(sequence.ids.end(), prompt.begin() + std::ssize(sequence.ids), prompt.end());
  sequence.learned.resize(prompt.size());
  return sequence;
}

}  // namespace weft
