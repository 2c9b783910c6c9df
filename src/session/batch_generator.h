#pragma once

#include "data/prompt_set.h"
#include "session/rollouts.h"
#include "session/worker.h"
#include "train/agreement.h"

namespace weft {

// Counts replies, to tell the user when many were cut short.
struct ReplyCounts {
  int64_t replies = 0, cut_off = 0;

  void add(const Reply& reply);
  double cut_off_share() const;
  // A warning, or "" if few were cut off.
  std::string warning(int64_t max_tokens) const;
};

// Generates the replies to a set of prompts, which the job's ranks share.
//
// The prompts go in rounds, each through an engine of its own. A reply's rounding depends on what
// it was batched with, and this way that is the same wherever a run began.
class BatchGenerator {
 public:
  // Gets a prompt's --n replies, or none if it has a fault.
  using Take = std::function<void(const PromptRecord&, std::span<const Rollout>)>;

  // Plans the engine. `most_arena_bytes` is as in EngineWish. Every rank makes one, and calls
  // run().
  BatchGenerator(const JobConfig& config, const ModelFiles& files, const Worker& worker,
                 PromptSet prompts, Scorer* scorer = nullptr,
                 std::optional<int64_t> most_arena_bytes = {});

  const PromptSet& prompts() const { return prompts_; }
  const EnginePlan& plan() const { return plan_; }
  // The seed that repeats the replies, or none if they are greedy.
  std::optional<uint64_t> seed() const;
  void set_seed(uint64_t seed) { seed_ = seed; }
  // All that decides the replies, except for the weights.
  Description settings() const;

  // For a job that only generates: its model, with an arena for plan().
  std::unique_ptr<Model> load_model() const;

  // Calls `take` on rank 0 for each prompt from `first` on, in order. The model's arena must have
  // room for plan(), and is free again afterwards. A RewardError, even one from `take`, is thrown
  // on every rank.
  void run(Model& model, const Take& take, int64_t first = 0) const;

 private:
  struct Round;
  class Progress;

  void run_round(Model& model, Round& round, const Take& take, Progress& progress) const;
  void share_replies(Round& round) const;

  const JobConfig config_;
  const ModelFiles& files_;
  const Worker& worker_;
  PromptSet prompts_;
  RolloutRunner runner_;
  const Prompter& prompter_ = runner_.prompter();
  uint64_t seed_;
  int64_t samples_;
  int64_t round_size_;  // In prompts, over all ranks.
  EnginePlan plan_;
};

// Reads the prompts of the data's test split, for a job that doesn't train. Every rank calls it.
PromptSet open_test_prompts(JobConfig& config, const ModelFiles& files, Communicator& world);

}  // namespace weft
