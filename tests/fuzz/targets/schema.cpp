// The input is a JSON schema. A random walk under its masks must meet no dead end, each mask must
// agree with the bytes of its tokens, and what the walk completes must be JSON.

#include <nlohmann/json.hpp>

#include "core/random.h"
#include "fuzz/targets.h"
#include "grammar/matcher.h"
#include "grammar/reply_grammar.h"

void weft::fuzz::schema(std::string_view bytes) {
  using namespace weft::grammar;
  static const std::vector<std::string> kTokens = [] {
    std::vector<std::string> tokens = {"\":", "\",", "\"}", "{\"", "a\"", "ab", "abcde", "12", "é"};
    for (int byte = 0; byte < 0xFF; ++byte) tokens.emplace_back(1, static_cast<char>(byte));
    return tokens;
  }();
  static const Vocabulary kVocabulary(kTokens);
  const ReplyRules rules{.schema = std::make_shared<const Json>(parse_json(bytes, "input"))};
  const Grammar compiled = reply_grammar(rules, {}, kVocabulary);
  Matcher matcher(compiled, kVocabulary);
  const RandomKey key = RandomKey().with(bytes);
  Matcher::State state = matcher.start();
  std::string text;
  for (int step = 0; step < 60; ++step) {
    if (matcher.is_complete(state) && !Json::accept(text)) fail("this isn't JSON: {}", text);
    std::vector<uint32_t> mask(kVocabulary.mask_words());
    matcher.allow(state, mask);
    std::vector<std::string_view> allowed;
    for (size_t id = 0; id < kTokens.size(); ++id) {
      const bool is_allowed = (mask[id / 32] >> (id % 32) & 1) != 0;
      if (is_allowed != (matcher.after(state, kTokens[id]) != Matcher::kDead))
        fail("the mask is wrong for token {} after {}", id, text);
      if (is_allowed) allowed.emplace_back(kTokens[id]);
    }
    if (allowed.empty() && !matcher.is_complete(state)) fail("a dead end: {}", text);
    if (allowed.empty()) return;
    // The first tokens close strings, so they are favoured.
    const size_t among = key.bits(2 * step) % 4 == 0 ? 3 : allowed.size();
    const std::string_view token = allowed[key.bits(2 * step + 1) % among % allowed.size()];
    state = matcher.after(state, token);
    text += token;
  }
}
