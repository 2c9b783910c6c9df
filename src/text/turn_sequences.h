#pragma once

#include "text/chat_template.h"
#include "text/growing_text.h"
#include "text/turn_text.h"

namespace weft {

// Tokenizes the learned turns of one conversation, and lays them out in as few sequences as can be.
class TurnSequences {
 public:
  // `stop_ids` end a reply, and the first of them is the usual one. `call_end` takes its place
  // after a tool call. `guarded` are as in TextGuard. All must outlive this object.
  TurnSequences(const Tokenizer& tokenizer, std::span<const int32_t> stop_ids,
                std::optional<int32_t> call_end, std::span<const int32_t> guarded)
      : tokenizer_(tokenizer),
        stop_ids_(stop_ids),
        guarded_(guarded),
        call_end_(call_end),
        text_(tokenizer, guarded) {}

  // Returns the token that ends the turn, unless neither the template nor the tokenizer has one.
  std::optional<int32_t> add(const TurnText& turn);

  // If the last sequence is a prefix of the whole conversation, appends the rest of it, unlearned.
  // Most conversations then have exactly the ids that Transformers gives them.
  void complete(const jinja::Text& whole);

  std::vector<ChatTemplate::Tokens> take() && { return std::move(sequences_); }

 private:
  Tokenizer::Located reply_after(const std::vector<int32_t>& prompt, const TurnText& turn);
  std::optional<size_t> find_end(const Tokenizer::Located& reply, const TurnText& turn) const;
  ChatTemplate::Tokens& sequence_for(const std::vector<int32_t>& prompt);

  const Tokenizer& tokenizer_;
  std::span<const int32_t> stop_ids_, guarded_;
  std::optional<int32_t> call_end_;
  GrowingText text_;
  std::vector<ChatTemplate::Tokens> sequences_;
};

}  // namespace weft
