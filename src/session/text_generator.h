#pragma once

#include "core/log.h"
#include "session/model_setup.h"
#include "text/chat_template.h"

namespace weft {

// A model and its tokenizer on one device, which continue one text at a time.
class TextGenerator {
 public:
  struct Reply {
    std::string text;
    Tokens ids;             // With the end token, if one came.
    std::string_view stop;  // "end" or "length".
  };
  // Gets each piece of a reply's text as soon as it is generated.
  using OnText = std::function<void(std::string_view)>;

  // The weights are loaded later, when the size of the KV cache is known.
  TextGenerator(JobConfig config, LogSink sink);
  ~TextGenerator();

  // Continues `prompt`. Under --chat, the prompt is a user's message instead, and this replies.
  Reply complete(const std::string& prompt, const OnText& on_text = {});

  // Loads the chat template, and the weights with a KV cache of `context` tokens.
  void begin_chat(int64_t context);
  // After begin_chat(): replies to a list of {"role", "content"}. The oldest exchanges are left out
  // if they leave no room for a reply.
  Reply reply_to(Json messages, const OnText& on_text = {});

  // The seed that repeats the replies, or none if they are greedy.
  std::optional<uint64_t> seed() const;

 private:
  const ChatTemplate& chat_template();
  Tokens encode_text(const std::string& text) const;
  void require_positions_for(const Tokens& prompt) const;
  void reserve(int64_t tokens);
  Reply generate(const Tokens& prompt, bool is_turn, const OnText& on_text);

  Log log_;
  std::optional<LogScope> log_scope_;  // Open while the members below are made and destroyed.
  JobConfig config_;
  ModelFiles files_;
  Tokenizer tokenizer_;
  std::optional<ChatTemplate> chat_template_;
  ops::Sampling sampling_;
  Worker worker_;
  std::unique_ptr<Model> model_;
  std::optional<Generator> generator_;
};

}  // namespace weft
