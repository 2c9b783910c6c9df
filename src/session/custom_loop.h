#pragma once

#include "core/log.h"
#include "session/answers.h"
#include "session/worker.h"
#include "train/memory_plan.h"

namespace weft {

// A model on one device, for a caller that brings its own data, loss and schedule.
class CustomLoop {
 public:
  struct Example {
    Tokens ids;
    std::vector<float> weights;  // [ids], or empty. The first token's is unused.
  };

  // A sequence may have --seq tokens.
  CustomLoop(JobConfig config, LogSink sink);
  ~CustomLoop();

  const ModelFiles& files() const { return files_; }
  const Prompter& prompter() const { return prompter_; }

  // Returns the log-probability of each example's tokens from the second on. If it `learns`, it
  // also adds the gradient of the sum of -weight * log-probability to those since the last update.
  std::vector<std::vector<float>> run(std::span<const Example> examples, bool learns);
  // Returns the gradient's norm before clipping. If that isn't finite, it throws, and only drops
  // the gradient.
  double update(double lr);
  // As answer_prompts(), on the weights as they are now.
  Json sample(const Prompter& prompter, const JobConfig& config, const Json& prompts,
              const std::function<void()>& poll);
  // Writes the model, or its adapter.
  void save(const Path& out, bool overwrite);

 private:
  void check(const Example& example, size_t index, bool learns) const;

  Log log_;
  std::optional<LogScope> log_scope_;  // Open while the members below are made and destroyed.
  JobConfig config_;
  ModelFiles files_;
  Worker worker_;
  Prompter prompter_;
  EngineSettings engine_;
  std::unique_ptr<Model> model_;
  std::optional<Trainer> trainer_;
  std::optional<StepResult> pending_;  // Of the last backward pass since an update.
  int64_t passes_ = 0, updates_ = 0;
};

}  // namespace weft
