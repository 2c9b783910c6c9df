#include "serve/logprobs.h"

#include <fmt/core.h>

#include "text/utf8.h"

namespace weft::serve {
namespace {

// JSON has no infinity, and this is what OpenAI writes instead.
double finite_logprob(const ScoredToken& token) { return std::max(-9999.0F, token.logprob); }

// A token that is part of a character is spelled as OpenAI does, so no two have the same name.
std::string token_name(const Tokenizer& tokenizer, int32_t id) {
  std::string bytes = tokenizer.bytes(id);
  if (bytes.empty()) return fmt::format("token_id:{}", id);
  if (utf8::valid_size(bytes) == bytes.size()) return bytes;
  std::string name = "bytes:";
  for (const char byte : bytes) name += fmt::format("\\x{:02x}", static_cast<uint8_t>(byte));
  return name;
}

Json chat_entry(const Tokenizer& tokenizer, const ScoredToken& token) {
  const std::string bytes = tokenizer.bytes(token.id);
  return {{"token", token_name(tokenizer, token.id)},
          {"logprob", finite_logprob(token)},
          {"bytes", std::vector<uint8_t>(bytes.begin(), bytes.end())}};
}

}  // namespace

Json chat_logprobs(const Tokenizer& tokenizer, const std::vector<PlacedToken>& tokens) {
  Json content = Json::array();
  for (const PlacedToken& token : tokens) {
    Json top = Json::array();
    for (const ScoredToken& other : token.alternatives) top.push_back(chat_entry(tokenizer, other));
    content.push_back(chat_entry(tokenizer, token));
    content.back()["top_logprobs"] = std::move(top);
  }
  return {{"content", std::move(content)}};
}

// Here the alternatives always include the token itself.
Json completion_logprobs(const Tokenizer& tokenizer, const std::vector<PlacedToken>& tokens) {
  Json::array_t names, logprobs, tops, offsets;
  for (const PlacedToken& token : tokens) {
    const std::string name = token_name(tokenizer, token.id);
    Json top;
    for (const ScoredToken& other : token.alternatives)
      top.emplace(token_name(tokenizer, other.id), finite_logprob(other));
    if (token.has_score) top.emplace(name, finite_logprob(token));
    names.emplace_back(name);
    logprobs.push_back(token.has_score ? Json(finite_logprob(token)) : Json());
    tops.push_back(std::move(top));
    offsets.emplace_back(token.offset);
  }
  return {{"tokens", std::move(names)},
          {"token_logprobs", std::move(logprobs)},
          {"top_logprobs", std::move(tops)},
          {"text_offset", std::move(offsets)}};
}

}  // namespace weft::serve
