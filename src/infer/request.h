#pragma once

// What is asked of an Engine, and what comes back.

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "core/random.h"

namespace weft {

using Tokens = std::vector<int32_t>;

// The penalties and biases change the logits first. The rest is as ops::Draw has it.
struct Sampling {
  static constexpr float kLeastTemperature = 1e-6F;  // Below this, decoding is greedy.

  float temperature = 0;
  int32_t top_k = 0;
  float top_p = 1, min_p = 0;
  float repetition_penalty = 1;  // Transformers': of the tokens that the prompt or the reply has.
  // OpenAI's: subtracted from the logit of a token that the reply has, once, and for each time.
  float presence_penalty = 0, frequency_penalty = 0;
  std::map<int32_t, float> logit_bias;
  RandomKey key;  // A token's random numbers depend on this and on its position alone.

  // The key of one of the samples that a seed gives.
  static RandomKey key_of(uint64_t seed, uint64_t sample) { return RandomKey{seed}.with(sample); }
};

// Limits a reply to some language, such as the JSON that fits a schema. Each request has its own.
class Constraint {
 public:
  virtual ~Constraint() = default;
  // Sets the bit of each token that may come next: bit id % 32 of mask[id / 32], which is all zeros
  // at first. Returns false instead if any token may.
  virtual bool allow(std::span<uint32_t> mask) = 0;
  // Moves on by a token that allow() has allowed.
  virtual void accept(int32_t token) = 0;
};

struct ScoredToken {
  int32_t id = 0;
  float logprob = 0;
};

// Log-probabilities are the model's own, before any penalty, constraint or cut.
struct Scoring {
  static constexpr int32_t kMostAlternatives = 20;

  int32_t alternatives = 0;  // How many of the likeliest tokens come with each token.
  float temperature = 1;     // Divides the logits.
  bool of_prompt = false;    // The prompt's tokens, from the second on, are reported too.
};

struct Token : ScoredToken {
  std::vector<ScoredToken> alternatives;  // The likeliest first.
  bool is_prompt = false;
  bool is_end = false;  // One of the request's end tokens.
};

enum class Finish : uint8_t {
  kEnd,        // An end token came.
  kStop,       // on_token returned false.
  kLength,     // It has max_tokens, or fills the engine's context.
  kCancelled,  // By Engine::cancel().
  kFailed,     // No token could be drawn: the logits aren't finite, or the constraint allows none.
};

struct Request {
  static constexpr int32_t kNoAdapter = -1;

  Tokens prompt;
  int64_t max_tokens = 0;
  Tokens end_tokens;
  Sampling sampling;
  std::optional<Scoring> scoring;  // Without it, tokens come with no log-probabilities.
  std::shared_ptr<Constraint> constraint;
  int32_t adapter = kNoAdapter;  // Among those of a model that has a stack of them.

  // Both are optional. The engine calls them on its caller's thread, and they may not call it back.
  std::function<bool(const Token&)> on_token;
  // The last call. `reused` counts the prompt's tokens that were found in the cache.
  std::function<void(Finish finish, int64_t reused)> on_finish;
};

}  // namespace weft
