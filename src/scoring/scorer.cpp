#include "scoring/scorer.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "core/log.h"
#include "text/reasoning.h"

namespace weft {

void check_scoring_options(const ScoringOptions& options) {
  for (const std::string& name : options.metrics) {
    if (find_metric(name) != nullptr || !options.command.empty()) continue;
    std::vector<std::string_view> names;
    for (const Metric& metric : built_in_metrics()) names.push_back(metric.name);
    refuse("--metric {}: the built-in metrics are {}. Any other needs a --reward-command.", name,
           fmt::join(names, ", "));
  }
}

Scorer::Scorer(ScoringOptions options) : options_(std::move(options)) {
  check_scoring_options(options_);
  for (const std::string& name : options_.metrics) {
    if (find_metric(name) == nullptr) commands_metrics_.push_back(name);
  }
  if (!options_.command.empty())
    command_ = std::make_unique<RewardCommand>(options_.command, options_.timeout);
}

void Scorer::check(const PromptSet& prompts) const {
  for (const std::string& name : options_.metrics) {
    const Metric* metric = find_metric(name);
    if (metric == nullptr) continue;
    int64_t unfit = 0;
    std::string first;
    for (int64_t i = 0; i < prompts.size(); ++i) {
      const PromptRecord prompt = prompts[i];
      if (!prompt.fault.empty() || metric->score("", prompt.expected)) continue;
      if (unfit++ == 0) first = prompt.where;
    }
    const int64_t all = prompts.size() - prompts.skipped();
    if (unfit == all) {
      refuse(
          "--metric {} compares with {}, and no record has one, such as {}. Name the replies' "
          "column, as in --columns answer=solution, or choose another metric.",
          name, metric->needs, first);
    }
    if (unfit > 0) {
      note("warning: {} leaves out {} of {} records, which lack {}. The first is {}.", name, unfit,
           all, metric->needs, first);
    }
  }
}

void Scorer::score(const PromptRecord& prompt, const std::string& completion,
                   const std::vector<int32_t>& ids, const OnScores& on_scores) {
  const std::string reply = std::string(prompt.starts_in_reasoning ? kThink : "") + completion;
  Json scores = Json::object();
  for (const std::string& name : options_.metrics) {
    const Metric* metric = find_metric(name);
    const auto value = metric != nullptr ? metric->score(reply, prompt.expected) : std::nullopt;
    scores[name] = value ? Json(*value) : Json();
  }
  if (!command_) return on_scores(scores);
  command_->ask(prompt.line_with({{"completion", completion}, {"completion_ids", ids}}),
                prompt.where, [this, scores, on_scores](const Json& answer) mutable {
                  add_answer(answer, scores);
                  on_scores(scores);
                });
}

// A bare number takes the name that --metric gives it, or else "reward".
void Scorer::add_answer(const Json& answer, Json& scores) const {
  const std::string own_name = commands_metrics_.empty() ? "reward" : commands_metrics_.front();
  const Json named = answer.is_object() ? answer : Json::object({{own_name, answer}});
  for (const std::string& name : commands_metrics_) {
    if (answer.is_null() || named.contains(name)) continue;
    blame_reward_command(fmt::format("answered {}, which has no score for --metric {}.",
                                     to_json_line(answer).substr(0, 200), name));
  }
  for (const auto& [name, value] : named.items()) {
    if (scores.contains(name) && find_metric(name) != nullptr)
      blame_reward_command(
          fmt::format("gives a score named {}, as --metric does. Rename it.", name));
    // A null alone says nothing of the names that other answers will have.
    if (!answer.is_null()) scores[name] = value;
  }
}

void Scorer::wait() {
  if (command_) command_->wait();
}

void Scorer::finish() {
  if (command_) command_->finish();
}

}  // namespace weft
