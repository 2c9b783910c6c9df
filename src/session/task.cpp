#include "session/task.h"

#include <fmt/format.h>

#include "session/score_means.h"

namespace weft {

std::optional<double> TaskResult::first_mean() const {
  return means.front().is_number() ? std::optional(means.front().get<double>()) : std::nullopt;
}

std::string TaskResult::text() const {
  std::vector<std::string> parts;
  for (const auto& [name, mean] : means.items()) {
    parts.push_back(mean.is_null() ? name + " scored no reply"
                                   : fmt::format("{} {:.4f}", name, mean.get<double>()));
  }
  return fmt::format("{}", fmt::join(parts, ", "));
}

Task::Task(const JobConfig& config, const ModelFiles& files, const Worker& worker, Scorer& scorer,
           PromptSet prompts, std::optional<int64_t> most_arena_bytes)
    : first_metric_(config.scoring.metrics.empty() ? "" : config.scoring.metrics.front()),
      world_(worker.world()),
      generator_(config, files, worker, std::move(prompts), &scorer, most_arena_bytes) {
  scorer.check(generator_.prompts());
}

// The command's text is left out, so that a run can go on once a faulty command is mended.
std::string Task::fingerprint() const {
  Description settings = generator_.settings();
  settings.erase("--precision");
  if (!first_metric_.empty()) settings["--metric"] = first_metric_;
  Checksum sum;
  sum.add(to_json_line(settings));
  return hex(sum.value());
}

TaskResult Task::measure(Model& model, const OnReply& on_reply) const {
  ScoreMeans means;
  ReplyCounts counts;
  generator_.run(model, [&](const PromptRecord& /*prompt*/, std::span<const Rollout> rollouts) {
    for (const Rollout& rollout : rollouts) {
      counts.add(rollout.reply);
      means.add(rollout.scores);
      on_reply(rollout.shown());
    }
  });
  const Json own = {means.json(), counts.replies, counts.cut_off};
  const Json all = Json::parse(first_ranks_text(world_, to_json_line(own)));
  return {all[0], {all[1], all[2]}};
}

void require_free_names(const Json& scores, const std::string& prefix, const Json& fields) {
  for (const auto& [name, score] : scores.items()) {
    if (!fields.contains(prefix + name)) continue;
    blame_reward_command(fmt::format(
        "gives a score named {}, and weft has its own {}{}. Rename it.", name, prefix, name));
  }
}

}  // namespace weft
