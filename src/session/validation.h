#pragma once

#include "session/job_config.h"
#include "train/checkpoints.h"
#include "train/feed.h"

namespace weft {

// A run's validation: its rows, when it is due, and which step has been the best.
class Validation {
 public:
  // Keeps its record of the best step in `state`.
  Validation(const JobConfig& config, const Dataset& data, Trainer& trainer, Backend& backend,
             RunState& state);

  // On a resume, the best step so far counts only if its loss was over the same rows, and if its
  // model can still be written.
  void review_best(Checkpoints& checkpoints);

  Feed& feed() { return feed_; }
  int64_t rows() const;
  bool is_due(int64_t last_step) const;
  bool is_out_of_patience() const;

  // The metrics of the model as it is now, under names such as eval_loss.
  Json measure() const;
  // Also notes the loss, and counts it toward --keep-best and --patience. A step that was skipped
  // can't be the best.
  Json measure_and_rank(bool step_was_skipped);

 private:
  const JobConfig& config_;
  const Dataset& data_;
  Backend& backend_;
  RunState& state_;
  Feed feed_;
};

}  // namespace weft
