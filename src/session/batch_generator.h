#pragma once

#include "data/prompt_set.h"
#include "infer/engine_plan.h"
#include "session/prompter.h"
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
  // Gets a prompt's --n replies, or none if it has a fault. Returns false to stop.
  using Take = std::function<bool(const PromptRecord&, const std::vector<Reply>&)>;

  // Plans the engine. `most_arena_bytes` is as in EngineWish. Every rank makes one, and calls
  // run().
  BatchGenerator(const JobConfig& config, const ModelFiles& files, const Worker& worker,
                 PromptSet prompts, std::optional<int64_t> most_arena_bytes = {});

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
  // room for plan(), and is free again afterwards.
  void run(Model& model, const Take& take, int64_t first = 0) const;

 private:
  struct Item;
  class Progress;

  Request request_for(Item& item, int64_t sample) const;
  bool run_round(Model& model, std::vector<Item>& round, int64_t first, const Take& take,
                 Progress& progress) const;
  void share_replies(std::vector<Item>& round) const;

  const JobConfig& config_;
  const ModelFiles& files_;
  const Worker& worker_;
  PromptSet prompts_;
  Prompter prompter_;
  uint64_t seed_;
  int64_t samples_;
  int64_t round_size_;  // In prompts, over all ranks.
  EnginePlan plan_;
};

// Reads the prompts of the data's test split, for a job that doesn't train. Every rank calls it.
PromptSet open_test_prompts(JobConfig& config, const ModelFiles& files, Communicator& world);

}  // namespace weft
