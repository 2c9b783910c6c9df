#pragma once

#include "train/checkpoints.h"
#include "train/feed.h"
#include "session/run_folder.h"
#include "session/job_config.h"

namespace weft {

// A training run, from its options to the model in --out. Every rank makes one, and calls
// prepare() and then train().
class Run {
 public:
  // Takes hold of --out, and finds the checkpoint to resume from.
  Run(ModelFiles model, RunOptions options, Backend& backend, Communicator& world);

  // Reads the data, and chooses what the user left open. Without `groups`, a planner is still to
  // choose the layout, and divides the step by changing the settings that this returns.
  TrainerSettings& prepare(const Groups* groups);

  // Returns, on rank 0, the metrics of the step whose model was written. A stop signal makes it
  // save a checkpoint and fail. The prediction is set beside what is measured.
  Json train(const Groups& groups, std::optional<double> predicted_step_s);

 private:
  void find_checkpoint();
  void check_identity(const RegionSource& stored);
  void review_best();
  void plan_steps();
  void require_disk_space() const;
  void announce(const MemoryPlan& memory) const;
  void load_weights(const RegionSource& stored);
  void begin_record();

  void loop();
  Json take_step();
  Json validate();
  void save(bool is_last);
  Json write_result();

  int64_t eval_end() const;
  bool out_of_patience() const;
  int64_t count_parameters(bool of_adapter) const;

  ModelFiles model_;
  RunOptions options_;
  Backend& backend_;
  Communicator& world_;
  std::optional<RunFolder> folder_;  // On rank 0.
  std::optional<Trainer> trainer_;
  std::optional<Feed> feed_, eval_feed_;
  Checkpoints checkpoints_;
  RunState state_;
  Choices choices_;
  int64_t saved_step_ = 0;
  int64_t skipped_in_a_row_ = 0;
  int64_t end_ = 0;  // The position at which the run ends.
  LearningRate rate_;
  std::vector<double> step_seconds_;
};

}  // namespace weft
