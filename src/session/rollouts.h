#pragma once

#include "infer/engine_plan.h"
#include "scoring/scorer.h"
#include "session/prompter.h"
#include "train/policy_step.h"

namespace weft {

// The model's answer to a prompt: one reply, or several between which a reward command has spoken.
struct Rollout {
  const PromptRecord* prompt;
  RandomKey key;

  Reply reply;                   // The last.
  Json history = Json::array();  // The messages between the prompt and that reply.
  Json scores = Json::object();  // The command's are sums over the turns.
  Completion completion;
  int64_t turns = 0;
  bool is_done = false;

  // For people to read: `where`, `prompt`, `expected`, any `history`, `completion`, `stop` and
  // `scores`.
  Json shown() const;
};

// Generates rollouts and scores them. A finished reply is scored while the others still grow.
//
// All rollouts take their first turns, then those that go on take their second, and so on. What is
// batched together, and so how it is rounded, then doesn't depend on how fast the command is.
class RolloutRunner {
 public:
  // Is told how many tokens were sampled since its last call.
  using OnProgress = std::function<void(int64_t tokens)>;

  // `scorer` may be null. With `policy_temperature`, replies are plain samples of the model at that
  // temperature, whatever the job's sampling options, and have their log-probabilities.
  RolloutRunner(const JobConfig& config, const ModelFiles& files, Scorer* scorer,
                std::optional<float> policy_temperature = {});

  const Prompter& prompter() const { return prompter_; }

  // The model's arena must have room for `settings`, and is free again afterwards.
  void run(Model& model, const EngineSettings& settings, std::span<Rollout> rollouts,
           const OnProgress& on_progress) const;

 private:
  struct Turn;

  int64_t room_after(const Rollout& rollout, int64_t tokens, int64_t context) const;
  Request request_for(Turn& turn, int64_t context, std::vector<Turn*>& ended) const;
  void judge(Turn& turn, bool is_last, size_t count) const;
  bool go_on(Turn& turn, int64_t context) const;

  const ModelFiles& files_;
  Prompter prompter_;
  Scorer* scorer_;
  std::optional<float> policy_temperature_;
  int64_t max_tokens_, max_turns_;
  bool skips_failures_;
};

// Calls `work`. If that throws a RewardError on any rank, this throws it on all.
void share_reward_error(Communicator& world, const std::function<void()>& work);

}  // namespace weft
