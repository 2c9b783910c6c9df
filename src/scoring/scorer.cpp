#include "scoring/scorer.h"

#include <fmt/format.h>

#include <charconv>
#include <cmath>

#include "core/log.h"
#include "text/reasoning.h"

namespace weft {
namespace {

// These two need no expected reply.
constexpr char kFormat[] = "format", kLength[] = "length";

bool is_built_in(std::string_view name) {
  return find_metric(name) != nullptr || name == kFormat || name == kLength;
}

TextPattern format_of(const ScoringOptions& options) try {
  return TextPattern::whole(options.format_pattern);
} catch (const InputError& error) {
  refuse("--format-pattern: {}", error.what());
}

}  // namespace

std::vector<Scorer::Reward> Scorer::rewards_of(const ScoringOptions& options) {
  std::vector<Reward> rewards;
  for (const std::string& given : options.rewards) {
    const size_t colon = given.rfind(':');
    Reward reward{given.substr(0, colon), 1};
    if (colon != std::string::npos) {
      const char* last = given.data() + given.size();
      const auto [end, error] = std::from_chars(&given[colon + 1], last, reward.weight);
      if (error != std::errc() || end != last || !std::isfinite(reward.weight))
        refuse("--reward {}: write NAME or NAME:WEIGHT, as in format:0.2.", given);
    }
    if (std::ranges::count(rewards, reward.name, &Reward::name) > 0)
      refuse("--reward names {} twice. Give it once, with its weight.", reward.name);
    rewards.push_back(std::move(reward));
  }
  return rewards;
}

void check_scoring_options(const ScoringOptions& options) {
  bool uses_format = false;
  const auto require_known = [&](std::string_view option, const std::string& name) {
    uses_format |= name == kFormat;
    if (is_built_in(name) || !options.command.empty()) return;
    std::vector<std::string_view> names;
    for (const Metric& metric : built_in_metrics()) names.push_back(metric.name);
    refuse("{} {}: the built-in ones are {}, {}, {}. Any other needs a --reward-command.", option,
           name, fmt::join(names, ", "), kFormat, kLength);
  };
  for (const std::string& name : options.metrics) require_known("--metric", name);
  for (const auto& reward : Scorer::rewards_of(options)) require_known("--reward", reward.name);
  if (uses_format == options.format_pattern.empty())
    refuse("--format-pattern and the reward or metric `format` go together. Give both.");
  if (uses_format) format_of(options);
  if (options.max_turns > 1 && options.command.empty())
    refuse("--max-turns needs a --reward-command, to answer the model's turns.");
}

Scorer::Scorer(ScoringOptions options)
    : options_(std::move(options)), rewards_(rewards_of(options_)), names_(options_.metrics) {
  check_scoring_options(options_);
  for (const Reward& reward : rewards_) {
    if (std::ranges::count(names_, reward.name) == 0) names_.push_back(reward.name);
  }
  std::ranges::remove_copy_if(names_, std::back_inserter(commands_names_), is_built_in);
  if (!options_.format_pattern.empty()) format_ = format_of(options_);
  if (!options_.command.empty())
    command_ = std::make_unique<RewardCommand>(options_.command, options_.timeout);
}

void Scorer::check(const PromptSet& prompts) const {
  for (const std::string& name : names_) {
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
          "{} compares with {}, and no record has one, such as {}. Name the replies' column, as "
          "in --columns answer=solution, or choose another metric.",
          name, metric->needs, first);
    }
    if (unfit > 0) {
      note("warning: {} leaves out {} of {} records, which lack {}. The first is {}.", name, unfit,
           all, metric->needs, first);
    }
  }
}

Json Scorer::built_in_score(const std::string& name, const PromptRecord& prompt,
                            const Attempt& attempt) const {
  const std::string reply =
      std::string(prompt.starts_in_reasoning ? kThink : "") + attempt.completion;
  if (name == kLength) return -attempt.length;
  if (name == kFormat) return format_->matches(stripped(reply)) ? 1.0 : 0.0;
  const Metric* metric = find_metric(name);
  const auto value = metric != nullptr ? metric->score(reply, prompt.expected) : std::nullopt;
  return value ? Json(*value) : Json();
}

void Scorer::score(const PromptRecord& prompt, const Attempt& attempt,
                   const OnVerdict& on_verdict) {
  Verdict verdict{Json::object(), Json::object()};
  for (const std::string& name : names_)
    verdict.built_in[name] = built_in_score(name, prompt, attempt);
  if (!command_) return on_verdict(verdict);
  Json added = {{"completion", attempt.completion}, {"completion_ids", attempt.ids}};
  added.update(attempt.more_fields);
  command_->ask(prompt.line_with(added), prompt.where,
                [this, verdict, on_verdict](const Json& answer) mutable {
                  add_answer(answer, verdict);
                  on_verdict(verdict);
                });
}

// A bare number takes the first name that the options give the command, or else "reward". A null
// alone says nothing of the names that other answers will have.
void Scorer::add_answer(Json answer, Verdict& verdict) const {
  if (answer.is_null()) return;
  const std::string shown = to_json_line(answer).substr(0, 200);
  const std::string own_name = commands_names_.empty() ? "reward" : commands_names_.front();
  if (!answer.is_object()) answer = Json::object({{own_name, answer}});
  if (answer.contains(kMessages) && !answer[kMessages].empty()) {
    if (options_.max_turns == 1)
      blame_reward_command(
          "answered with messages, and the model has one turn. Add --max-turns N.");
    verdict.messages = answer[kMessages];
  }
  answer.erase(kMessages);
  for (const std::string& name : commands_names_) {
    if (answer.contains(name) || !verdict.messages.is_null()) continue;
    blame_reward_command(fmt::format("answered {}, which has no score named {}.", shown, name));
  }
  for (const auto& [name, value] : answer.items()) {
    if (verdict.built_in.contains(name) && is_built_in(name))
      blame_reward_command(fmt::format("gives a score named {}, as weft does. Rename it.", name));
  }
  verdict.commands = std::move(answer);
}

std::optional<double> Scorer::reward(const Json& scores) const {
  std::optional<double> sum;
  for (const auto& [name, score] : scores.items()) {
    const auto named = std::ranges::find(rewards_, name, &Reward::name);
    const bool is_only_metric = is_built_in(name) && std::ranges::count(names_, name) > 0;
    if (score.is_null() || (rewards_.empty() ? is_only_metric : named == rewards_.end())) continue;
    sum = sum.value_or(0) + (rewards_.empty() ? 1 : named->weight) * score.get<double>();
  }
  return sum;
}

void Scorer::wait() {
  if (command_) command_->wait();
}

void Scorer::finish() {
  if (command_) command_->finish();
}

}  // namespace weft
