#include "serve/choice_reader.h"

#include "serve/api_error.h"
#include "text/utf8.h"

namespace weft::serve {
namespace {

int64_t count_characters(std::string_view text) {
  return std::ssize(text) - std::ranges::count_if(text, utf8::is_continuation);
}

}  // namespace

ChoiceDelta& ChoiceDelta::operator+=(ChoiceDelta more) {
  parts += more.parts;
  std::ranges::move(more.tokens, std::back_inserter(tokens));
  finish_reason = more.finish_reason;
  return *this;
}

ChoiceReader::ChoiceReader(const Query& query, const ReplyContext& context, size_t prompt)
    : query_(query),
      text_(context.tokenizer, context.prompts[prompt], context.stops),
      parser_(context.format) {
  const Tokens& ids = context.prompts[prompt];
  if (query.alternatives && !query.is_chat())
    counter_.emplace(context.tokenizer, std::span(ids).first(query.echo ? 0 : ids.size()));
  if (query.echo) echo(context.tokenizer, ids, std::get_if<std::string>(&query.prompts[prompt]));
}

ChoiceDelta ChoiceReader::push(Token token) {
  ChoiceDelta delta = std::exchange(opening_, {});
  if (!token.is_prompt && !token.is_end) delta.parts += parser_.push(text_.push(token.id));
  has_calls_ |= !delta.parts.tool_calls.empty();
  if (query_.alternatives || query_.return_token_ids)
    delta.tokens.push_back(placed(std::move(token)));
  return delta;
}

ChoiceDelta ChoiceReader::finish(Finish why) {
  if (why == Finish::kFailed) {
    throw ApiError(500,
                   "no token could be drawn: the model's logits are not finite, or the schema "
                   "allows none of its tokens.");
  }
  ChoiceDelta delta = std::exchange(opening_, {});
  delta.parts += parser_.push(text_.finish());
  delta.parts += parser_.finish();
  has_calls_ |= !delta.parts.tool_calls.empty();
  delta.finish_reason = why == Finish::kLength ? "length" : has_calls_ ? "tool_calls" : "stop";
  return delta;
}

// A prompt that came as text is echoed as it came, without a token that the tokenizer put first.
void ChoiceReader::echo(const Tokenizer& tokenizer, const Tokens& ids, const std::string* text) {
  const std::string decoded = tokenizer.decode(ids);
  opening_.parts.content = text != nullptr ? *text : decoded;
  if (!query_.alternatives) return;
  characters_ = count_characters(opening_.parts.content) - count_characters(decoded);
  opening_.tokens.push_back(placed({{ids.front()}, {}, /*is_prompt=*/true}));
  opening_.tokens.back().offset = 0;
  opening_.tokens.back().has_score = false;
}

PlacedToken ChoiceReader::placed(Token token) {
  const int64_t offset = std::max<int64_t>(characters_, 0);
  if (counter_) characters_ += count_characters(counter_->push(token.id));
  return {std::move(token), offset};
}

}  // namespace weft::serve
