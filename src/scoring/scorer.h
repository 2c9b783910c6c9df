#pragma once

#include <memory>
#include <nlohmann/json.hpp>

#include "data/prompt_set.h"
#include "scoring/metric.h"
#include "scoring/options.h"
#include "scoring/reward_command.h"
#include "text/pattern.h"

namespace weft {

// Refuses a metric or a reward that nothing would give.
void check_scoring_options(const ScoringOptions& options);

// One of the model's turns.
struct Attempt {
  std::string completion;
  std::vector<int32_t> ids;
  double length = 0;  // The share of --max-tokens that the model has written, in all its turns.
  Json more_fields = Json::object();  // For the reward command.
};

// Scores completions by the built-in metrics and by a reward command.
class Scorer {
 public:
  // Both are objects of named scores, in which null is no score.
  struct Verdict {
    Json built_in;  // With a null for each other name that the options have, in their order.
    Json commands;
    Json messages;  // A list with which the command answers the model, or null.
  };
  using OnVerdict = std::function<void(const Verdict& verdict)>;

  // Starts the command, if there is one.
  explicit Scorer(ScoringOptions options);

  // Refuses prompts of which a built-in metric could score none, and warns if it can't score some.
  void check(const PromptSet& prompts) const;

  // The calls of `on_verdict` come in order, but perhaps only during a later call.
  void score(const PromptRecord& prompt, const Attempt& attempt, const OnVerdict& on_verdict);
  // Both deliver all the verdicts that are still to come. Nothing can follow finish().
  void wait();
  void finish();

  // The weighted sum of those scores that are rewards: the ones that the options name or, if they
  // name none, the command's. Nothing if each of them is null.
  std::optional<double> reward(const Json& scores) const;

 private:
  struct Reward {
    std::string name;
    double weight;
  };

  friend void check_scoring_options(const ScoringOptions& options);
  static std::vector<Reward> rewards_of(const ScoringOptions& options);
  Json built_in_score(const std::string& name, const PromptRecord& prompt,
                      const Attempt& attempt) const;
  void add_answer(Json answer, Verdict& verdict) const;

  ScoringOptions options_;
  std::vector<Reward> rewards_;
  std::vector<std::string> names_;           // The metrics, and then the other rewards.
  std::vector<std::string> commands_names_;  // Those of them that aren't built in.
  std::optional<TextPattern> format_;
  std::unique_ptr<RewardCommand> command_;
};

}  // namespace weft
