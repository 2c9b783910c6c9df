#pragma once

#include <nlohmann/json.hpp>

#include "scoring/scorer.h"
#include "session/batch_generator.h"

namespace weft {

struct TaskResult {
  // An object with each score's mean over the replies that have it, or null if none has. The first
  // is the one that ranks models.
  Json means;
  ReplyCounts counts;

  std::optional<double> first_mean() const;
  std::string text() const;  // "exact 0.8500, json 1.0000"
};

// Prompts, and the metrics that a model's replies to them are scored by.
class Task {
 public:
  // Gets a reply as Rollout::shown() has it.
  using OnReply = std::function<void(const Json& reply)>;

  // Every rank makes one, and calls measure().
  Task(const JobConfig& config, const ModelFiles& files, const Worker& worker, Scorer& scorer,
       PromptSet prompts, std::optional<int64_t> most_arena_bytes = {});

  const BatchGenerator& generator() const { return generator_; }
  // Changes with whatever makes two results incomparable.
  std::string fingerprint() const;

  // `on_reply` is called on rank 0, in the data's order. Every rank gets the result, or else the
  // RewardError.
  TaskResult measure(Model& model, const OnReply& on_reply) const;

 private:
  std::string first_metric_;
  Communicator& world_;
  BatchGenerator generator_;
};

// Throws a RewardError if a name in `scores`, after `prefix`, is a key of `fields` already.
void require_free_names(const Json& scores, const std::string& prefix, const Json& fields);

}  // namespace weft
