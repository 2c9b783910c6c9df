#pragma once

#include "core/log.h"
#include "infer/engine.h"
#include "session/model_setup.h"
#include "session/prompter.h"

namespace weft {

// A model on one device, with its tokenizer and an engine, for a job that only generates.
class TextGenerator {
 public:
  // The weights are loaded later, when the size of the cache is known. `adapters` are folders of
  // LoRA adapters for the model, which Request::adapter chooses among.
  TextGenerator(JobConfig config, LogSink sink, const std::vector<std::string>& adapters = {});
  ~TextGenerator();

  const ModelFiles& files() const { return files_; }
  // An adapter may have a chat template and end tokens of its own.
  const Prompter& prompter(int32_t adapter = Request::kNoAdapter) const {
    return prompters_.at(adapter + 1);
  }

  // Loads the weights, with an engine for up to `sequences` requests at once, unless the options
  // give that number. Each may have `context` tokens, or all the model's positions if those are
  // fewer. If that many don't fit, it settles for `least_context` or more.
  Engine& load(int64_t context, int64_t sequences, int64_t least_context = 0);
  // The same, for a server. Without a `context`, it has as many of the model's positions as fit.
  Engine& load_to_serve(std::optional<int64_t> context);
  // For a process that has other uses for the device's memory: by default, 8,192 positions.
  Engine& load_for_calls(std::optional<int64_t> context);

  // Continues `prompt`. Under --chat or --system, it is a user's message instead, and this replies.
  Reply complete(const std::string& prompt, const Prompter::OnText& on_text = {});
  // The same for each of --n samples.
  std::vector<Reply> complete_each(const std::string& prompt);

  // Loads the chat template, and the weights with a cache of `context` tokens.
  void begin_chat(int64_t context);
  // After begin_chat(): replies to a list of {"role", "content"}. The oldest exchanges are left out
  // if they leave no room for a reply. The reply is cut short once `should_stop` returns true.
  Reply reply_to(Json messages, const Prompter::OnText& on_text = {},
                 const std::function<bool()>& should_stop = {});

  // The seed that repeats the replies, or none if they are greedy.
  std::optional<uint64_t> seed() const;

 private:
  Engine& load(EngineWish wish, bool touches_memory);
  Prompt prepare(const std::string& prompt, int64_t sequences);
  void require_positions_for(const Prompt& prompt) const;
  // Gives a callback that stores a reply, and throws if that has failed.
  std::function<void(Reply)> keep_in(Reply& place) const;
  Reply generate(const Prompt& prompt, const Prompter::OnText& on_text,
                 const std::function<bool()>& should_stop = {});

  Log log_;
  std::optional<LogScope> log_scope_;  // Open while the members below are made and destroyed.
  JobConfig config_;
  ModelFiles files_;
  std::vector<ModelFiles> adapters_;
  std::vector<Prompter> prompters_;  // The model's, and then the adapters'.
  Worker worker_;
  std::unique_ptr<Model> model_;
  std::optional<Engine> engine_;
};

}  // namespace weft
