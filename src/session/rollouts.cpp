#include "session/rollouts.h"

#include "core/error.h"
#include "infer/engine.h"
#include "session/turns.h"
#include "train/agreement.h"

namespace weft {
namespace {

void add_scores(Json& sums, const Json& more) {
  for (const auto& [name, score] : more.items()) {
    Json& sum = sums[name];
    if (!score.is_null())
      sum = sum.is_null() ? score : Json(sum.get<double>() + score.get<double>());
  }
}

}  // namespace

Json Rollout::shown() const {
  Json line = {{"where", prompt->where},
               {"prompt", prompt->text},
               {"expected", prompt->expected ? Json(*prompt->expected) : Json()}};
  if (!history.empty()) line["history"] = history;
  line.update({{"completion", reply.text}, {"stop", reply.stop()}, {"scores", scores}});
  return line;
}

// A rollout's current turn.
struct RolloutRunner::Turn {
  Rollout& rollout;
  ReplyFormat format;
  Json said;  // The reply as a message, if there may be several turns.
  Scorer::Verdict verdict;
  size_t index = 0;  // Among those that the command is asked about before weft waits for it.
};

RolloutRunner::RolloutRunner(const JobConfig& config, const ModelFiles& files, Scorer* scorer,
                             std::optional<float> policy_temperature)
    : files_(files),
      prompter_(config, files),
      scorer_(scorer),
      policy_temperature_(policy_temperature),
      max_tokens_(config.generation.max_tokens),
      max_turns_(config.scoring.max_turns),
      skips_failures_(config.data.skip_bad && !policy_temperature) {}

// The tokens that may be sampled after that many. The last needs no place in the context.
int64_t RolloutRunner::room_after(const Rollout& rollout, int64_t tokens, int64_t context) const {
  return std::min(std::ssize(rollout.prompt->ids) + max_tokens_, context + 1) - tokens;
}

Request RolloutRunner::request_for(Turn& turn, int64_t context, std::vector<Turn*>& ended) const {
  Rollout& rollout = turn.rollout;
  const PromptRecord& record = *rollout.prompt;
  Completion& completion = rollout.completion;
  turn.format = format_after(completion.ids, record, prompter_);
  const auto on_reply = [this, &turn, &rollout, &record, &completion, &ended](Reply reply) {
    if (reply.finish == Finish::kFailed && !skips_failures_) {
      fail("{}: {}{}", record.where, prompter_.failure(),
           policy_temperature_ ? "" : " --skip-bad goes on without that reply.");
    }
    if (rollout.turns++ == 0 && reply.text.starts_with(record.overlap))
      reply.text.erase(0, record.overlap.size());
    completion.ids.insert(completion.ids.end(), reply.ids.begin(), reply.ids.end());
    completion.is_sampled.resize(completion.ids.size(), true);
    completion.logprobs.insert(completion.logprobs.end(), reply.logprobs.begin(),
                               reply.logprobs.end());
    completion.is_truncated = reply.finish == Finish::kLength;
    rollout.reply = std::move(reply);
    ended.push_back(&turn);
  };
  Request request = prompter_.request({completion.ids, record.is_turn, turn.format}, 0, on_reply);
  request.max_tokens = room_after(rollout, std::ssize(completion.ids), context);
  if (policy_temperature_) {
    request.sampling = {.temperature = *policy_temperature_};
    request.scoring = {.temperature = *policy_temperature_};
  }
  request.sampling.key = rollout.key;
  // The model that a run writes will stop at these too.
  std::ranges::copy(files_.turn_ends, std::back_inserter(request.end_tokens));
  return request;
}

void RolloutRunner::judge(Turn& turn, bool is_last, size_t count) const {
  Rollout& rollout = turn.rollout;
  if (scorer_ == nullptr) {
    rollout.is_done = true;
    return;
  }
  Attempt attempt{rollout.reply.text, rollout.reply.ids,
                  static_cast<double>(rollout.completion.logprobs.size()) /
                      static_cast<double>(std::max<int64_t>(max_tokens_, 1))};
  attempt.more_fields = {{"completion_index", turn.index}, {"completion_count", count}};
  if (max_turns_ > 1) {
    turn.said = message_of(rollout.reply, turn.format, prompter_.tokenizer());
    attempt.more_fields.update(
        {{"message", turn.said}, {"history", rollout.history}, {"last_turn", is_last}});
  }
  scorer_->score(*rollout.prompt, attempt,
                 [&turn, &rollout, is_last](const Scorer::Verdict& verdict) {
                   turn.verdict = verdict;
                   if (!is_last && !verdict.messages.is_null()) return;
                   const Json earlier = std::exchange(rollout.scores, verdict.built_in);
                   add_scores(rollout.scores, earlier);
                   add_scores(rollout.scores, verdict.commands);
                   rollout.is_done = true;
                 });
}

// Appends the command's messages, unless they would leave no room for another reply.
bool RolloutRunner::go_on(Turn& turn, int64_t context) const {
  Rollout& rollout = turn.rollout;
  const Json& messages = turn.verdict.messages;
  Tokens more;
  try {
    more = ids_after(rollout.reply, turn.said, messages, *rollout.prompt, prompter_);
  } catch (const InputError& error) {
    blame_reward_command(fmt::format("answered {} with messages that can't be used: {}",
                                     rollout.prompt->where, error.what()));
  }
  Completion& completion = rollout.completion;
  if (room_after(rollout, std::ssize(completion.ids) + std::ssize(more), context) < 1) return false;
  completion.ids.insert(completion.ids.end(), more.begin(), more.end());
  completion.is_sampled.resize(completion.ids.size(), false);
  rollout.history.push_back(turn.said);
  rollout.history.insert(rollout.history.end(), messages.begin(), messages.end());
  add_scores(rollout.scores, turn.verdict.commands);
  return true;
}

void RolloutRunner::run(Model& model, const EngineSettings& settings, std::span<Rollout> rollouts,
                        const OnProgress& on_progress) const {
  std::deque<Turn> turns;
  std::vector<Turn*> playing, ended;
  for (Rollout& rollout : rollouts) {
    rollout.completion = {rollout.prompt->ids, std::vector(rollout.prompt->ids.size(), false)};
    playing.push_back(&turns.emplace_back(Turn{rollout}));
  }
  Engine engine(model, settings);
  while (!playing.empty()) {
    for (size_t i = 0; i < playing.size(); ++i) {
      playing[i]->index = i;
      engine.submit(request_for(*playing[i], settings.context, ended));
    }
    while (!engine.is_idle() || !ended.empty()) {
      const int64_t before = engine.counts().sampled_tokens;
      engine.step();
      for (Turn* turn : std::exchange(ended, {})) {
        const Rollout& rollout = turn->rollout;
        const bool is_cut_short =
            rollout.reply.finish != Finish::kEnd && rollout.reply.finish != Finish::kStop;
        judge(*turn, is_cut_short || rollout.turns == max_turns_, playing.size());
      }
      on_progress(engine.counts().sampled_tokens - before);
    }
    if (scorer_ == nullptr) return;
    scorer_->wait();
    std::vector<Turn*> next, out_of_room;
    for (Turn* turn : playing) {
      if (turn->rollout.is_done) continue;
      turn->index = out_of_room.size();
      (go_on(*turn, settings.context) ? next : out_of_room).push_back(turn);
    }
    for (Turn* turn : out_of_room) judge(*turn, true, out_of_room.size());
    scorer_->wait();
    playing = std::move(next);
  }
}

void share_reward_error(Communicator& world, const std::function<void()>& work) {
  std::string failure;
  try {
    work();
  } catch (const RewardError& error) {
    failure = error.what();
  }
  if (!any_rank(world, !failure.empty())) return;
  for (const std::string& text : all_ranks_texts(world, failure)) {
    if (!text.empty()) throw RewardError(text);
  }
}

}  // namespace weft
