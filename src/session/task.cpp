#include "session/task.h"

#include <fmt/format.h>

namespace weft {
namespace {

// The means of scores, in the order in which their names first came.
class ScoreMeans {
 public:
  void add(const Json& scores) {
    constexpr size_t kMostScores = 32;
    for (const auto& [name, score] : scores.items()) {
      auto sum = std::ranges::find(sums_, name, &Sum::name);
      if (sum == sums_.end()) sum = sums_.insert(sum, {name});
      if (score.is_null()) continue;
      sum->total += score.get<double>();
      ++sum->count;
    }
    if (sums_.size() <= kMostScores) return;
    blame_reward_command(
        fmt::format("gives more than {} names. Give all answers the same few.", kMostScores));
  }

  Json json() const {
    Json means = Json::object();
    for (const auto& [name, total, count] : sums_)
      means[name] = count > 0 ? Json(total / count) : Json();
    if (means.empty()) means["reward"] = nullptr;
    return means;
  }

 private:
  struct Sum {
    std::string name;
    double total = 0, count = 0;
  };
  std::vector<Sum> sums_;
};

Json reply_to_read(const PromptRecord& prompt, const Reply& reply) {
  return {{"where", prompt.where},
          {"prompt", prompt.text},
          {"expected", prompt.expected ? Json(*prompt.expected) : Json()},
          {"completion", reply.text},
          {"stop", reply.stop()}};
}

}  // namespace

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

Task::Task(const JobConfig& config, const ModelFiles& files, const Worker& worker,
           PromptSet prompts, std::optional<int64_t> most_arena_bytes)
    : config_(config),
      world_(worker.world()),
      generator_(config, files, worker, std::move(prompts), most_arena_bytes) {
  if (worker.leads()) scorer_.emplace(config.scoring).check(generator_.prompts());
}

// The command's text is left out, so that a run can go on once a faulty command is mended.
std::string Task::fingerprint() const {
  Description settings = generator_.settings();
  settings.erase("--precision");
  if (!config_.scoring.metrics.empty()) settings["--metric"] = config_.scoring.metrics.front();
  Checksum sum;
  sum.add(to_json_line(settings));
  return hex(sum.value());
}

TaskResult Task::measure(Model& model, const OnReply& on_reply, bool is_last) {
  ScoreMeans means;
  ReplyCounts counts;
  // The other ranks are waiting for rank 0, so it can't simply throw.
  std::string failure;
  const auto attempt = [&](const std::function<void(Scorer&)>& work) {
    try {
      if (scorer_ && failure.empty()) work(*scorer_);
    } catch (const RewardError& error) {
      failure = error.what();
    }
  };
  generator_.run(model, [&](const PromptRecord& prompt, const std::vector<Reply>& replies) {
    for (const Reply& reply : replies) {
      counts.add(reply);
      auto take = [&, shown = reply_to_read(prompt, reply)](const Json& scores) mutable {
        means.add(scores);
        shown["scores"] = scores;
        on_reply(shown);
      };
      attempt([&](Scorer& scorer) { scorer.score(prompt, reply.text, reply.ids, take); });
    }
    return failure.empty();
  });
  attempt(is_last ? &Scorer::finish : &Scorer::wait);

  const Json own = {failure, means.json(), counts.replies, counts.cut_off};
  const Json all = Json::parse(first_ranks_text(world_, to_json_line(own)));
  if (const std::string message = all[0]; !message.empty()) throw RewardError(message);
  return {all[1], {all[2], all[3]}};
}

void require_whole_model(const Layout& layout) {
  if (layout.tp == 1 && layout.pp == 1 && layout.ep == 1 && (layout.zero < 3 || layout.dp == 1))
    return;
  refuse(
      "--metric and --reward-command need the whole model on each rank, and the layout {} divides "
      "it. Use --layout dp={}, with zero=2 at most. Or leave them out of training, and give its "
      "checkpoints to weft eval.",
      layout.text(), layout.ranks());
}

void require_free_names(const Json& scores, const std::string& prefix, const Json& fields) {
  for (const auto& [name, score] : scores.items()) {
    if (!fields.contains(prefix + name)) continue;
    blame_reward_command(fmt::format(
        "gives a score named {}, and weft has its own {}{}. Rename it.", name, prefix, name));
  }
}

}  // namespace weft
