#pragma once

#include "grammar/constraints.h"
#include "pretrained/model_files.h"
#include "session/job_config.h"
#include "text/chat_template.h"

namespace weft {

struct Reply {
  std::string text;
  Tokens ids;  // With the end token, if one came.
  Finish finish = Finish::kLength;
  std::vector<float> logprobs;  // Of `ids`. They are 0 unless the request asks for them.

  // As results have it: "end", "stop" for a stop string, "length" or "error".
  std::string_view stop() const;
};

// A prompt's tokens. A turn asks for the assistant's reply in a chat.
struct Prompt {
  Tokens ids;
  bool is_turn = false;
  ReplyFormat format;
};

// Makes requests from text, with a model's tokenizer and template and a job's generation options.
class Prompter {
 public:
  // Gets each piece of a reply's text as soon as it is generated.
  using OnText = std::function<void(std::string_view)>;

  // `adapter` is the place of `files` in a stack of adapters.
  Prompter(const JobConfig& config, const ModelFiles& files, int32_t adapter = Request::kNoAdapter);

  // A copy with another job's generation options and seed.
  Prompter with_sampling_of(const JobConfig& config, const ModelFiles& files) const;

  const Tokenizer& tokenizer() const { return tokenizer_; }
  // It is loaded by the first call. From then on, threads may share this object.
  const ChatTemplate& chat_template() const;
  // The job's --json-schema, and what makes the constraints for that or for any other rules.
  const ReplyRules& rules() const { return rules_; }
  const Constraints& constraints() const { return *constraints_; }
  uint64_t seed() const { return seed_; }
  bool samples() const { return sampling_.temperature > 0; }

  // What to tell a user of a reply that has failed.
  std::string_view failure() const;

  Prompt plain(const std::string& text) const;
  Prompt turn(const Conversation& conversation) const;

  // With the job's sampling, length and schema, and the tokens at which such a reply ends. `sample`
  // tells apart the replies that one seed gives. It has no callbacks.
  Request request(const Prompt& prompt, uint64_t sample = 0) const;
  // The same, with callbacks that make the reply's text. That ends at the job's stop strings, and a
  // turn has its reasoning in <think> tags.
  Request request(const Prompt& prompt, uint64_t sample, std::function<void(Reply)> on_reply,
                  OnText on_text = {}) const;

 private:
  void take_sampling(const JobConfig& config, const ModelFiles& files);

  GenerationOptions options_;
  Path folder_;
  TemplateOptions template_options_;
  Tokenizer tokenizer_;
  mutable std::optional<ChatTemplate> chat_template_;
  Tokens end_tokens_;
  mutable Tokens turn_ends_;
  uint64_t seed_ = 0;
  Sampling sampling_;
  int32_t adapter_;
  ReplyRules rules_;
  std::shared_ptr<const Constraints> constraints_;
};

}  // namespace weft
