#pragma once

#include <nlohmann/json.hpp>

#include "session/metrics.h"
#include "session/on_policy.h"
#include "session/run_folder.h"
#include "session/run_plan.h"
#include "session/validation.h"

namespace weft {

struct Callbacks {
  LogSink log;  // Gets the job's notes, warnings and progress.
  // Asked after each step. If it returns true on any rank, all save a checkpoint and are done().
  std::function<bool()> should_stop;
};

struct Outcome {
  // Whether should_stop() ended the run. There is then a checkpoint to resume from, and no model.
  bool stopped = false;
  int64_t step = 0;  // The step whose model was written, or at which the run stopped.
  Json metrics;      // On rank 0, that step's line of metrics.jsonl.

  // For callers that promise a model: throws an Error that names `cause`, and says how to go on.
  void fail_if_stopped(std::string_view cause) const;
};

// A training job, which its caller steps:
//
//   Session session(config, callbacks);
//   while (!session.done()) session.step();
//   const Outcome outcome = session.finish();
//
// It installs no signal handler, and prints nothing. Among several ranks, each makes a session and
// calls the same methods in the same order.
class Session {
 public:
  // Opens the model and the data, takes hold of --out, and loads the weights or the checkpoint to
  // resume from. `rendezvous` is null if there is only one rank.
  Session(JobConfig config, Callbacks callbacks, Rendezvous* rendezvous = nullptr);
  ~Session();

  // Takes one optimizer step, then validates and saves if that is due. Returns the step's metrics.
  Json step();
  // True after the last step, when --patience has run out, once a stop was asked for, and after a
  // step that threw.
  bool done() const;
  // The validation metrics of the model as it is now. They don't count toward --keep-best or
  // --patience, so asking for them doesn't change the run.
  Json evaluate();
  // Writes a checkpoint of the current step, and waits until it is complete.
  void save();
  // Writes the model into --out, unless the run was stopped, and frees the weights on the device.
  // It may come before the last step. Nothing can follow it.
  Outcome finish();

  int64_t steps_done() const { return state_.step; }
  int64_t total_steps() const { return plan_.rate.steps; }

 private:
  void load_model();
  void begin_record();
  void require_usable(std::string_view call) const;
  int64_t rows_per_step() const;
  Json train_and_validate();
  Json train();
  void give_up_if_diverged();
  void give_up_if_reward_failed();
  void save_checkpoint(bool waits);
  void write_model(int64_t step);

  Log log_;
  std::optional<LogScope> log_scope_;  // Open while the members below are made and destroyed.
  std::function<bool()> should_stop_;
  JobConfig config_;
  ModelFiles files_;
  Worker worker_;
  std::optional<RunFolder> folder_;  // On rank 0.
  Checkpoints checkpoints_;
  RunState state_;
  RunPlan plan_;
  std::unique_ptr<Model> model_;  // Null after finish().
  std::optional<Trainer> trainer_;
  // The steps come from one of these two.
  std::optional<Feed> feed_;
  std::optional<OnPolicy> on_policy_;
  std::optional<Validation> validation_;
  std::optional<TrainingProgress> progress_;
  int64_t saved_step_ = 0;
  int64_t skipped_in_a_row_ = 0;
  std::string reward_failure_;
  bool stopped_ = false;
  bool in_step_ = false;  // It stays true if a step throws, which leaves the state undefined.
  std::vector<double> step_seconds_;
};

}  // namespace weft
