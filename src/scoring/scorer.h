#pragma once

#include <memory>

#include "data/prompt_set.h"
#include "scoring/metric.h"
#include "scoring/options.h"
#include "scoring/reward_command.h"

namespace weft {

// Refuses a metric that nothing would give.
void check_scoring_options(const ScoringOptions& options);

// Scores completions by the built-in metrics and by a reward command.
class Scorer {
 public:
  // Gets an object of named scores, with those of `options.metrics` first. Null is no score.
  using OnScores = std::function<void(const Json& scores)>;

  // Starts the command, if there is one.
  explicit Scorer(ScoringOptions options);

  // Refuses prompts of which a built-in metric could score none, and warns if it can't score some.
  void check(const PromptSet& prompts) const;

  // The calls of `on_scores` come in order, but perhaps only during a later call.
  void score(const PromptRecord& prompt, const std::string& completion,
             const std::vector<int32_t>& ids, const OnScores& on_scores);
  // Both deliver all the scores that are still to come. Nothing can follow finish().
  void wait();
  void finish();

 private:
  void add_answer(const Json& answer, Json& scores) const;

  ScoringOptions options_;
  std::vector<std::string> commands_metrics_;  // Those of `options_.metrics` that aren't built in.
  std::unique_ptr<RewardCommand> command_;
};

}  // namespace weft
