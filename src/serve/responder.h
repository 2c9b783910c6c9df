#pragma once

#include "serve/choice_reader.h"
#include "serve/mailbox.h"

namespace weft::serve {

// Writes the response to one query in OpenAI's shapes, from the events of its choices.
class Responder {
 public:
  // `key` makes the ids of the response and of its tool calls.
  Responder(Query query, ReplyContext context, std::string model, RandomKey key);
  Responder(const Responder&) = delete;
  Responder& operator=(const Responder&) = delete;

  // For a stream. These return server-sent events, of which a token may give none.
  std::string chunks_for(ChoiceEvent event);
  std::string last_chunks() const;

  // Otherwise.
  void add(ChoiceEvent event);
  std::string whole();

 private:
  struct Progress {
    ChoiceReader reader;
    ChoiceDelta whole;
    int64_t calls = 0;  // Those that have been written.
    bool has_begun = false;
  };

  ChoiceDelta read(ChoiceEvent event);
  Json message_json(int32_t index, const ReplyParts& parts);
  Json choice_json(int32_t index, const ChoiceDelta& delta);
  Json usage_json() const;
  std::string envelope(const Json& choices, bool has_usage) const;

  const Query query_;
  const ReplyContext context_;
  RandomKey key_;
  std::string head_;  // The text that every object of the response begins with.
  std::vector<Progress> choices_;
  int64_t prompt_tokens_ = 0, cached_tokens_ = 0, completion_tokens_ = 0;
};

// One server-sent event.
std::string sse_event(std::string_view data);

}  // namespace weft::serve
