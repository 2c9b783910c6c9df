#pragma once

#include "serve/query.h"
#include "session/prompter.h"

namespace weft::serve {

// What reading a query's replies takes to know.
struct ReplyContext {
  Tokenizer tokenizer;
  std::vector<Tokens> prompts;
  std::vector<std::string> stops;
  ReplyFormat format;
};

// A model or an adapter, under the name that clients ask for. Threads may share it.
class ServedModel {
 public:
  // It borrows `prompter`. `context` is the most tokens of a sequence.
  ServedModel(std::string name, const Prompter& prompter, const GenerationOptions& options,
              int64_t context);

  const std::string& name() const { return name_; }

  struct Prepared {
    ReplyContext context;
    std::vector<Request> choices;  // [prompts × samples]
  };
  // Renders and tokenizes the prompts, and compiles the constraints. `seed` is for a query that
  // has none.
  Prepared prepare(const Query& query, uint64_t seed) const;

 private:
  Conversation conversation_of(const Query& query) const;
  Tokens ids_of(const std::variant<std::string, Tokens>& prompt) const;
  Request request_for(const Query& query, const Tokens& prompt) const;

  std::string name_;
  const Prompter& prompter_;
  std::vector<std::string> stops_;
  int64_t context_;
  bool takes_reasoning_effort_;
};

// What a request gets unless it says otherwise. Those of `options` that choose among tokens replace
// all the model's own.
Sampling default_sampling(const GenerationOptions& options, const ModelFiles& files,
                          const Prompter& prompter);

}  // namespace weft::serve
