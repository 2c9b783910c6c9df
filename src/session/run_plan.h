#pragma once

// From a run's options, its data and its last checkpoint to the rows and steps that it trains.

#include "pretrained/model_files.h"
#include "session/rollout_plan.h"
#include "session/task.h"
#include "session/worker.h"
#include "train/memory_plan.h"
#include "train/run_state.h"

namespace weft {

// What a run has settled before its first step.
struct RunPlan {
  std::unique_ptr<Dataset> data, validation_data;  // The second may be null.
  TrainerSettings trainer;
  Choices choices;
  MemoryPlan memory;
  std::optional<double> predicted_step_s;  // On rank 0, if the planner was asked.
  std::optional<ModelFiles> teacher;
  std::unique_ptr<Scorer> scorer;  // Null unless replies are scored.
  std::unique_ptr<Task> task;      // Null unless validation scores them.

  // If the run learns from its own completions.
  struct Rollouts {
    StepRollouts step;
    EngineSettings engine;
  };
  std::optional<Rollouts> rollouts;

  // Set by plan_schedule().
  int64_t end = 0;  // The position in the data at which the run ends.
  LearningRate rate;
};

// Opens the data, and chooses what the options leave open: the rows' length, the step's size, and
// under --layout auto the worker's groups. A resumed run keeps the choices in `state`. It completes
// `config.data`, and gives `model` the chat template and the tokens whose rows are trained. Every
// rank calls it.
RunPlan plan_run(JobConfig& config, ModelFiles& model, TrainerSettings settings, Worker& worker,
                 const RunState& state);

// Sets the run's end, after --steps or --epochs if that comes first, and its learning rates.
void plan_schedule(RunPlan& plan, const JobConfig& config, const RunState& state,
                   int64_t rows_per_step);

// Notes what will be trained, and what was chosen for the user.
void announce(const RunPlan& plan, const JobConfig& config, const Worker& worker,
              const RunState& state, int64_t rows_per_step);

// Counts the adapter's parameters, or else those of the rest of the model.
int64_t count_parameters(const TrainerSettings& settings, bool of_adapter);

}  // namespace weft
