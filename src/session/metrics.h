#pragma once

#include "core/json.h"
#include "core/log.h"
#include "session/job_config.h"
#include "train/run_state.h"

namespace weft {

// On the first step's line: the validation loss before any update.
constexpr char kStartLoss[] = "start_eval_loss";

// run.json, which says what the run is.
Json run_settings(const ModelFiles& model, const RunOptions& options, const Trainer& trainer,
                  const DeviceInfo& device, const LearningRate& rate);

// One line of metrics.jsonl, whose fields docs/training.md lists.
Json metrics_line(const RunState& state, const StepResult& result, double lr, double seconds,
                  int64_t peak_bytes);
// The loss, and DPO's margin and accuracy, under names that begin with `prefix`.
void add_totals(Json& line, const std::string& prefix, const Totals& totals);

class TrainingProgress {
 public:
  TrainingProgress(int64_t steps_done, int64_t steps) : first_(steps_done + 1), last_(steps) {}
  void show(const Json& line);

 private:
  int64_t first_, last_;
  Stopwatch since_first_;  // The first step is slow, so it is left out of the estimate.
  ProgressLine progress_;
};

}  // namespace weft
