#pragma once

#include "infer/reply_text.h"
#include "serve/served_model.h"
#include "text/reply_parser.h"

namespace weft::serve {

struct PlacedToken : Token {
  int64_t offset = 0;     // In characters of the choice's text.
  bool has_score = true;  // An echoed prompt's first token has none.
};

// One choice of a response, or what a token adds to it.
struct ChoiceDelta {
  ReplyParts parts;
  std::vector<PlacedToken> tokens;  // Only if the query asks for their ids or log-probabilities.
  std::string_view finish_reason;   // Empty until the end.

  ChoiceDelta& operator+=(ChoiceDelta more);
  bool is_empty() const { return parts == ReplyParts() && tokens.empty() && finish_reason.empty(); }
};

// Turns the tokens of one choice into its text, reasoning and tool calls.
class ChoiceReader {
 public:
  // It borrows `query`. `prompt` is an index of the context's prompts.
  ChoiceReader(const Query& query, const ReplyContext& context, size_t prompt);

  ChoiceDelta push(Token token);
  // Throws an ApiError if the choice has failed.
  ChoiceDelta finish(Finish why);

 private:
  void echo(const Tokenizer& tokenizer, const Tokens& ids, const std::string* text);
  PlacedToken placed(Token token);

  const Query& query_;
  ReplyText text_;
  ReplyParser parser_;
  ChoiceDelta opening_;                   // Goes out with the first token.
  std::optional<StreamDecoder> counter_;  // For the tokens' offsets.
  int64_t characters_ = 0;
  bool has_calls_ = false;
};

}  // namespace weft::serve
