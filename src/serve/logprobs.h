#pragma once

// Tokens' log-probabilities, in the two shapes that the API has for them.

#include "serve/choice_reader.h"

namespace weft::serve {

Json chat_logprobs(const Tokenizer& tokenizer, const std::vector<PlacedToken>& tokens);
Json completion_logprobs(const Tokenizer& tokenizer, const std::vector<PlacedToken>& tokens);

}  // namespace weft::serve
