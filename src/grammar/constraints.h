#pragma once

#include "core/units.h"
#include "grammar/reply_rules.h"
#include "infer/request.h"
#include "text/reply_format.h"

namespace weft {

// Makes the constraints of one model's replies. Threads may share it. It keeps the grammars that it
// has compiled and their masks, within a limit of memory.
class Constraints {
 public:
  // Cheap: the tokens are sorted into a trie when the first constraint is made.
  explicit Constraints(const Tokenizer& tokenizer, int64_t memory_limit = 256 * kMiB);
  ~Constraints();

  // A constraint for one request, which ends at `end_tokens`. Null if the rules allow any reply.
  // Refuses a schema that it can't enforce. Call it off the engine's thread, since a new schema
  // takes milliseconds.
  std::shared_ptr<Constraint> make(const ReplyRules& rules, const ReplyFormat& format,
                                   const Tokens& end_tokens) const {
    return maker(rules, format, end_tokens)();
  }
  // The same for many requests, which then cost next to nothing each.
  using Maker = std::function<std::shared_ptr<Constraint>()>;
  Maker maker(const ReplyRules& rules, const ReplyFormat& format, const Tokens& end_tokens) const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace weft
