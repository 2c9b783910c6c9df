#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "core/json.h"
#include "text/reasoning.h"
#include "text/tokenizer.h"

namespace weft {

struct Conversation;
struct ReplyFormat;

struct TemplateOptions {
  std::optional<std::string> file;     // In place of the model's template.
  std::vector<std::string> arguments;  // Each is KEY=JSON.
  std::string clock;                   // As "2026-01-31 14:00:00". Empty means the time of loading.
};

struct ChatOptions {
  bool add_generation_prompt = false;  // Ends with the header of a reply.
  bool last_turn_only = false;         // Marks only the last of the assistant's turns.
  bool parse_special_in_content = false;
};

// A model's Jinja chat template. Cheap to copy, and safe to share among threads. A conversation
// that the template rejects is refused.
class ChatTemplate {
 public:
  // From `options.file`, else chat_template.jinja, else tokenizer_config.json, else the default.
  static ChatTemplate load(const Path& model_folder, const Tokenizer& tokenizer,
                           const TemplateOptions& options = {});

  bool is_default() const;
  // The Jinja source of a template that prompts as this object does, with its arguments as
  // defaults. Pass `adapted` if any conversation's Lessons::adapted was set.
  std::string source(bool adapted = false) const;

  // The token ids of the conversation, followed by the generation prompt.
  std::vector<int32_t> prompt(const Conversation& conversation,
                              bool parse_special_in_content = false) const;

  // For a reply that has been sampled, and whose ids must stay as they are. `exchange` has a user's
  // message, a stand-in for that reply with any calls that it made, and the messages that answer
  // it. Returns the ids from the reply's end, its end token included, to the start of the next
  // reply.
  std::vector<int32_t> after_reply(const Conversation& exchange) const;

  struct Tokens {
    std::vector<int32_t> ids;
    std::vector<uint8_t> learned;  // [ids]: 1 in the assistant's turns, except their headers.
  };
  struct Lessons {
    std::vector<Tokens> sequences;
    std::vector<int32_t> ends;     // The tokens that end the learned turns.
    bool adapted = false;          // The conversation needed the preamble of AdaptedTemplate.
    bool skips_reasoning = false;  // Its arguments turn reasoning off, and a turn had some.
  };
  // The training sequences: each learned turn as it would be generated, after the ids that prompt()
  // gives for the messages before it. Turns share a sequence wherever that is possible.
  Lessons lessons(const Conversation& conversation, bool parse_special_in_content) const;

  // One rendering, just as Transformers makes it. The messages may have any form.
  struct Encoded : Tokens {
    std::string text;
  };
  Encoded encode(const Conversation& conversation, ChatOptions options = {}) const;

  // Whether the template renders two conversations identically.
  bool renders_alike(const Conversation& a, const Conversation& b) const;

  // The tokens that end a reply.
  std::vector<int32_t> end_of_turn_ids() const;
  const ReasoningTags& reasoning_tags() const;
  // Whether a token delimits turns or texts, so that no message can contain it.
  bool is_marker(int32_t id) const;

 private:
  friend struct ReplyFormat;
  struct State;
  explicit ChatTemplate(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

}  // namespace weft
