#pragma once

#include "session/run_folder.h"
#include "session/run_plan.h"
#include "train/checkpoints.h"
#include "train/feed.h"

namespace weft {

// A run's validation: its rows, when it is due, and which step has been the best.
class Validation {
 public:
  // Keeps its record of the best step in `state`, and samples of replies in `folder`, which only
  // rank 0 has.
  Validation(const JobConfig& config, const RunPlan& plan, Model& model, Trainer& trainer,
             RunState& state, RunFolder* folder);

  // On a resume, the best step so far counts only if it was measured in the same way, and if its
  // model can still be written.
  void review_best(Checkpoints& checkpoints);

  // As Feed::score_reference().
  void score_reference();
  bool is_due(int64_t last_step) const;
  bool is_out_of_patience() const;

  // The metrics of the model as it is now, under names such as eval_loss.
  Json measure() const { return take_measurement().fields(); }
  // Also notes them, and counts them toward --keep-best and --patience. A step that was skipped
  // can't be the best.
  Json measure_and_rank(bool step_was_skipped);
  // The same before the first step, for that step's line: the loss and the task's scores.
  Json measure_start();

 private:
  struct Measurement {
    Json losses;  // With the objective's own metrics.
    std::optional<TaskResult> task;
    std::vector<Json> samples;  // On rank 0.

    Json fields() const;
  };

  // The rows of each source that are measured.
  std::vector<DataPart> parts() const;
  int64_t rows() const;
  Json measure_losses() const;
  Measurement take_measurement() const;
  void rank(const Measurement& measurement, bool step_was_skipped);

  const JobConfig& config_;
  // One of these two may be null. Prompts alone have no loss.
  const Dataset* data_;
  const Task* task_;
  Model& model_;
  RunState& state_;
  RunFolder* folder_;
  std::optional<Feed> feed_;
  bool has_warned_ = false;  // That a trained model's replies are cut off.
};

}  // namespace weft
