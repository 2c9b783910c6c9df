#pragma once

// What a run reports: run.json, the lines of metrics.jsonl, and its progress.

#include "core/json.h"
#include "core/log.h"
#include "session/run_plan.h"

namespace weft {

// On the first step's line, the validation before any update has this before its fields' names.
constexpr std::string_view kStartPrefix = "start_";

// The contents of run.json: the recorded options, with the values that the run settled on.
Json run_settings(const JobConfig& config, const RunPlan& plan, const ModelFiles& model,
                  const Worker& worker);

// One line of metrics.jsonl, whose fields docs/training.md lists.
Json metrics_line(const RunState& state, const StepResult& result, double lr, double seconds,
                  int64_t peak_bytes);
// The loss, and DPO's margin and accuracy, under names that begin with `prefix`.
void add_totals(Json& line, const std::string& prefix, const Totals& totals);

// Notes the predicted time and memory beside the measured ones, if any step was taken.
void note_predictions(const RunPlan& plan, const std::vector<double>& step_seconds,
                      int64_t used_bytes);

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
