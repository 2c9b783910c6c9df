#pragma once

// What `generate` and `chat` have in common.

#include "session/model_setup.h"
#include "infer/generator.h"
#include "text/chat_template.h"

namespace weft::cli {

struct SpeakerOptions {
  ModelOptions model;
  DeviceOptions device;
  int64_t max_tokens = 128;
  std::optional<double> temperature;
  int64_t top_k = 0;
  double top_p = 1;
  std::optional<double> repetition_penalty;  // By default, the model's.
  TemplateOptions chat;

  void declare(Options& options);
};

// A model and its tokenizer, continuing one text at a time.
class Speaker {
 public:
  struct Reply {
    std::string text;
    Tokens ids;             // With the end token, if it came.
    std::string_view stop;  // "end" or "length".
  };

  explicit Speaker(const SpeakerOptions& options);

  const ModelFiles& files() const { return files_; }
  const Tokenizer& tokenizer() const { return tokenizer_; }
  // A command's result, with the seed that repeats it if it was sampled.
  Json with_seed(Json result) const;

  // Loads the chat template. Replies then stop where its turns end too, and lose the space that
  // parts them from their header: the template writes it again.
  ChatTemplate reply_in_turns();
  // Refuses a prompt that the model has too few positions for, or that the loaded cache has.
  void require_room_for(const Tokens& prompt) const;
  // Loads the weights, with room for texts of `tokens`, or as many as the model has positions for.
  void load(int64_t tokens);
  int64_t capacity() const { return generator_->capacity(); }

  // With `stream`, the text is also printed as it comes.
  Reply continue_from(const Tokens& prompt, bool stream);

 private:
  const SpeakerOptions& options_;
  ModelFiles files_;
  Tokenizer tokenizer_;
  Tokens ends_;
  ops::Sampling sampling_;
  bool in_turns_ = false;
  std::unique_ptr<Backend> backend_;
  std::optional<Generator> generator_;
};

}  // namespace weft::cli
