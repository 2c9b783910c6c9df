#include "session/on_policy.h"

#include "core/log.h"
#include "session/score_means.h"
#include "train/agreement.h"

namespace weft {

OnPolicy::OnPolicy(const JobConfig& config, const RunPlan& plan, const ModelFiles& files,
                   Model& model)
    : plan_(plan),
      model_(model),
      world_(model.weights.groups().world),
      key_(RandomKey{config.data.seed}.with("rollouts")),
      order_(plan.data->rows(), config.data.seed, config.data.shuffle),
      scorer_(config.rollouts.on_policy && config.scoring.max_turns == 1 ? nullptr
                                                                         : plan.scorer.get()),
      runner_(config, files, scorer_, plan.trainer.loss.temperature) {
  if (scorer_ != nullptr) scorer_->check(*plan.data->prompts());
}

OnPolicy::Sampled OnPolicy::sample(int64_t position) {
  const Scope scope(model_.weights.backend(), "rollouts");
  const Stopwatch watch;
  StepRollouts step = plan_.rollouts->step;
  step.prompts = std::min(step.prompts, plan_.end - position);
  const int64_t first = step.first_of(world_.rank(), world_.size());
  std::map<int64_t, PromptRecord> prompts;
  std::vector<Rollout> rollouts;
  for (int64_t i = first; i < step.first_of(world_.rank() + 1, world_.size()); ++i) {
    const int64_t place = position + i / step.generations;
    if (!prompts.contains(place)) prompts[place] = (*plan_.data->prompts())[order_.row_at(place)];
    rollouts.push_back({&prompts[place], key_.with(place).with(i % step.generations)});
  }
  share_reward_error(world_, [&] {
    runner_.run(model_, plan_.rollouts->engine, rollouts, [](int64_t /*tokens*/) {});
  });

  Sampled sampled;
  double sums[5] = {};
  auto& [all_tokens, tokens, logprob, truncated, turns] = sums;
  for (const Rollout& rollout : rollouts) {
    const Completion& completion = sampled.own.emplace_back(rollout.completion);
    all_tokens += static_cast<double>(completion.ids.size());
    tokens += static_cast<double>(completion.logprobs.size());
    for (const float value : completion.logprobs) logprob += value;
    truncated += completion.is_truncated ? 1 : 0;
    turns += static_cast<double>(rollout.turns);
    if (first == 0 && rollout.prompt == rollouts[0].prompt)
      sampled.shown.push_back(rollout.shown());
  }
  world_.sum_on_host(sums);
  sampled.tokens = std::llround(all_tokens);
  if (!plan_.trainer.loss.teacher) add_rewards(rollouts, first, step.count(), sampled);
  const auto count = static_cast<double>(step.count());
  // The mean of -log p over a distribution's own samples estimates its entropy.
  sampled.metrics.update({{"completion_tokens", tokens / count},
                          {"truncated", truncated / count},
                          {"entropy", -logprob / tokens},
                          {"rollout_s", watch.seconds()}});
  if (turns > count) sampled.metrics["turns"] = turns / count;
  return sampled;
}

// `rollouts` are those from `first` on, among the step's `count`.
void OnPolicy::add_rewards(std::span<const Rollout> rollouts, int64_t first, int64_t count,
                           Sampled& sampled) {
  Json own = Json::array();
  for (const Rollout& rollout : rollouts) own.push_back(rollout.scores);
  ScoreMeans means;
  std::vector<double> rewards;
  rewards.reserve(count);
  for (const std::string& text : all_ranks_texts(world_, to_json_line(own))) {
    for (const Json& scores : Json::parse(text)) {
      means.add(scores);
      rewards.push_back(scorer_->reward(scores).value_or(NAN));
    }
  }
  const int64_t generations = plan_.rollouts->step.generations;
  const std::vector<double> advantages =
      advantages_of(rewards, generations, plan_.trainer.loss.policy.scale);
  for (size_t i = 0; i < rollouts.size(); ++i) sampled.own[i].advantage = advantages[first + i];
  for (size_t i = 0; i < sampled.shown.size(); ++i)
    sampled.shown[i].update({{"reward", rewards[i]}, {"advantage", advantages[i]}});

  int64_t flat = 0;
  for (int64_t i = 0; i < count; i += generations)
    flat += Spread(std::span(rewards).subspan(i, generations)).deviation == 0 ? generations : 0;
  const Spread all(rewards);
  sampled.metrics = {{"reward", all.count > 0 ? all.mean : NAN},
                     {"reward_std", all.deviation},
                     {"equal_rewards", static_cast<double>(flat) / static_cast<double>(count)}};
  const Json named = means.json();
  for (const auto& [name, mean] : named.items()) {
    if (name != "reward") sampled.metrics["reward/" + name] = mean;
  }

  constexpr int64_t kPatience = 5;
  flat_steps_ = flat == count ? flat_steps_ + 1 : 0;
  if (++steps_ == 1 ? flat_steps_ == 0 : flat_steps_ != kPatience) return;
  note("warning: {}, so there is nothing to learn from{}. {}",
       all.count == 0
           ? "no completion has a reward"
           : fmt::format("each prompt's completions all have the same reward ({:.3g} on average)",
                         all.mean),
       steps_ == 1 ? "" : fmt::format(" for {} steps now", kPatience),
       fmt::format("Read some in {}. If the model never succeeds, try easier prompts, a partial "
                   "reward, more --generations or --max-tokens, or SFT first.",
                   RunFolder::kRollouts));
}

}  // namespace weft
