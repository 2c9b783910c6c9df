#include "session/session.h"

#include "core/error.h"
#include "pretrained/checkpoint_files.h"
#include "pretrained/model_writer.h"
#include "session/disk_space.h"
#include "session/job_checks.h"
#include "session/layout_choice.h"
#include "session/model_card.h"
#include "session/model_setup.h"
#include "session/resume.h"
#include "train/agreement.h"
#include "train/reference_weights.h"
#include "train/start_weights.h"

namespace weft {
namespace {

constexpr int64_t kMostSkippedInARow = 5;

ModelFiles open_for_training(const JobConfig& config) {
  check_training_options(config);
  ModelFiles model = open_model(config.model);
  check_training_model(config, model);
  return model;
}

}  // namespace

void Outcome::fail_if_stopped(std::string_view cause) const {
  if (stopped)
    fail("stopped by {}, with a checkpoint of step {}. Add --resume to go on.", cause, step);
}

Session::Session(JobConfig config, Callbacks callbacks, Rendezvous* rendezvous)
    : log_{std::move(callbacks.log)},
      log_scope_(std::in_place, log_),
      should_stop_(std::move(callbacks.should_stop)),
      config_(std::move(config)),
      files_(open_for_training(config_)),
      worker_(config_, rendezvous),
      checkpoints_(Path(config_.out) / RunFolder::kCheckpoints, worker_.backend(), worker_.world(),
                   config_.checkpoints.keep) {
  if (!config_.layout.is_auto())
    worker_.make_groups(given_layout(config_, files_.config, worker_.world().size()));
  TrainerSettings settings = trainer_settings(config_, files_, worker_.precision());
  if (files_.lora.rank == 0) files_.require_tokenizer_fits();
  if (worker_.leads())
    folder_.emplace(config_.out, config_.checkpoints.resume, config_.checkpoints.overwrite);
  // Rank 0 may still be tidying --out, so the others wait before they look for checkpoints in it.
  any_rank(worker_.world(), false);

  state_ = starting_state(config_, checkpoints_);
  saved_step_ = state_.step;
  plan_ = plan_run(config_, files_, std::move(settings), worker_, state_);
  state_.choices = plan_.choices;
  load_model();
  begin_record();
  progress_.emplace(state_.step, total_steps());
  log_scope_.reset();
}

Session::~Session() { log_scope_.emplace(log_); }

// Whatever can refuse the run comes before the weights are loaded, since that is slow.
void Session::load_model() {
  const RegionSource stored = stored_weights(config_.model, files_);
  check_identity(state_, config_, plan_, files_, stored, worker_.world());
  model_ = make_model(worker_.backend(), worker_.groups(), plan_.trainer, plan_.memory.arena);
  trainer_.emplace(*model_, plan_.trainer);
  if (plan_.rollouts) {
    on_policy_.emplace(config_, plan_, files_, *model_);
  } else {
    feed_.emplace(*plan_.data, *trainer_, config_.data.seed, config_.data.shuffle);
  }
  if (plan_.validation_data || plan_.task) {
    validation_.emplace(config_, plan_, *model_, *trainer_, state_, folder_ ? &*folder_ : nullptr);
    validation_->review_best(checkpoints_);
  }
  plan_schedule(plan_, config_, state_, rows_per_step());
  if (folder_)
    require_disk_space(config_, plan_, state_.step, checkpoints_, model_->weights, files_);
  announce(plan_, config_, worker_, state_, rows_per_step());

  load_weights(*model_, stored, config_.model);
  if (Weights* teacher = trainer_->loss().teacher_weights())
    set_start_weights(*teacher, plan_.teacher->read_weights(), 0);
  if (ReferenceWeights* reference = trainer_->loss().reference_weights()) reference->keep();
  if (feed_) feed_->score_reference(state_.position, plan_.end);
  if (validation_) validation_->score_reference();
  if (state_.step > 0) checkpoints_.restore(state_.step, model_->weights);
}

// Nothing in --out changes before this.
void Session::begin_record() {
  checkpoints_.set_aside_damaged();
  if (!folder_) return;
  folder_->continue_from(state_.step);
  folder_->write_settings(run_settings(config_, plan_, files_, worker_));
  if (state_.step < total_steps() && !model_files_in(config_.out).empty())
    note("the model in {} stays the earlier one until this run ends", config_.out);
  if (config_.tensorboard) folder_->start_events(state_.step + 1);
}

void Session::require_usable(std::string_view call) const {
  if (!model_) refuse("{} can't follow finish(). Start another session.", call);
  if (in_step_)
    refuse("{} needs the last step to have ended, and it failed or is still running.", call);
}

bool Session::done() const {
  return !model_ || in_step_ || stopped_ || state_.step >= total_steps() ||
         (validation_ && validation_->is_out_of_patience());
}

Json Session::step() {
  const LogScope log_scope(log_);
  if (done()) refuse("this session is done, and takes no more steps.");
  in_step_ = true;
  Json line = train_and_validate();
  if (folder_) folder_->append_metrics(line);
  progress_->show(line);
  give_up_if_diverged();
  give_up_if_reward_failed();

  const bool is_last = state_.step == total_steps();
  stopped_ = any_rank(worker_.world(), should_stop_ && should_stop_()) && !is_last;
  const int64_t every = config_.checkpoints.every;
  const bool is_best = config_.validation.keep_best && state_.best_step == state_.step;
  const bool is_due = is_best || (every > 0 && state_.step % every == 0);
  if (stopped_ || (is_due && skipped_in_a_row_ == 0)) save_checkpoint(stopped_ || is_last);
  checkpoints_.commit_if_ready();
  in_step_ = false;
  return line;
}

int64_t Session::rows_per_step() const {
  return feed_ ? feed_->rows_per_step() : plan_.rollouts->step.prompts;
}

Json Session::train() {
  Backend& backend = worker_.backend();
  const int64_t step = state_.step + 1;
  const double lr = plan_.rate.at(step);
  const Stopwatch watch;
  const Scope scope(backend, fmt::format("step {}", step));
  PolicyStep done;
  OnPolicy::Sampled sampled;
  if (feed_) {
    done.result =
        trainer_->step(feed_->step_at(state_.position, plan_.end), state_.updates + 1, lr);
    done.updates = done.result.applied ? 1 : 0;
  } else {
    try {
      sampled = on_policy_->sample(state_.position);
    } catch (const RewardError& error) {
      reward_failure_ = error.what();
      give_up_if_reward_failed();
    }
    done = learn_from(sampled.own, *trainer_, state_.updates + 1, lr);
    done.result.totals.tokens = static_cast<double>(sampled.tokens);
  }
  backend.finish();
  state_.step = step;
  state_.position = std::min(plan_.end, state_.position + rows_per_step());
  state_.tokens += static_cast<int64_t>(done.result.totals.tokens);
  state_.updates += done.updates;
  skipped_in_a_row_ = done.result.applied ? 0 : skipped_in_a_row_ + 1;
  step_seconds_.push_back(watch.seconds());

  Json line = metrics_line(state_, done.result, lr, step_seconds_.back(), backend.peak_bytes());
  line["epoch"] = static_cast<double>(state_.position) / plan_.data->rows();
  line.update(sampled.metrics);
  if (done.kl) line["kl"] = *done.kl;
  if (done.logprob_gap) line["logprob_gap"] = *done.logprob_gap;
  for (const Json& rollout : sampled.shown) {
    Json sample = {{"step", step}};
    sample.update(rollout);
    folder_->append_sample(RunFolder::kRollouts, std::move(sample));
  }
  return line;
}

Json Session::train_and_validate() {
  // The untrained model competes for the best too.
  const Json start =
      validation_ && state_.step == 0 ? validation_->measure_start() : Json::object();
  Json line = train();
  line.update(start);
  try {
    if (validation_ && validation_->is_due(total_steps()))
      line.update(validation_->measure_and_rank(skipped_in_a_row_ > 0));
  } catch (const RewardError& error) {
    reward_failure_ = error.what();  // The step itself is good, and will be saved.
  }
  return line;
}

void Session::give_up_if_diverged() {
  const int64_t most = state_.step == total_steps() ? 1 : kMostSkippedInARow;
  if (skipped_in_a_row_ < most) return;
  checkpoints_.commit();
  fail(
      "the loss or the gradient is not finite at step {}, so training stops, and {}. Lower --lr, "
      "or check the model's weights.",
      state_.step,
      saved_step_ > 0 ? fmt::format("the checkpoint of step {} stands", saved_step_)
                      : "nothing was saved");
}

void Session::give_up_if_reward_failed() {
  if (reward_failure_.empty()) return;
  if (state_.step == 0) fail("{}", reward_failure_);
  save_checkpoint(true);
  fail("{} Step {} has a checkpoint. Add --resume to go on.", reward_failure_, state_.step);
}

Json Session::evaluate() {
  const LogScope log_scope(log_);
  require_usable("evaluate()");
  if (!validation_) refuse("this job has no validation data. Add --eval-data or --eval-split.");
  return validation_->measure();
}

void Session::save() {
  const LogScope log_scope(log_);
  require_usable("save()");
  save_checkpoint(true);
}

// Unless it `waits`, the files are written while the next steps run.
void Session::save_checkpoint(bool waits) {
  if (const int64_t before = std::exchange(saved_step_, state_.step); before != state_.step) {
    if (folder_) folder_->sync();
    const auto describe = [this](const Path& folder) {
      write_description(folder, files_, storage_type(plan_.trainer.dtype));
    };
    // If a step was skipped, the weights may be at fault, so the previous checkpoint is kept.
    checkpoints_.save(model_->weights,
                      {.state = state_,
                       .layout = worker_.groups().place.layout,
                       .protected_steps = {config_.validation.keep_best ? state_.best_step : 0,
                                           skipped_in_a_row_ > 0 ? before : 0},
                       .describe = describe,
                       .overlaps = !waits && !worker_.device().uses_host_memory});
  }
  if (waits) checkpoints_.commit();
}

Outcome Session::finish() {
  const LogScope log_scope(log_);
  require_usable("finish()");
  if (!stopped_ && validation_ && validation_->is_out_of_patience())
    note("stopping early: validation has not improved since step {}", state_.best_step);
  progress_.reset();
  save_checkpoint(true);
  const int64_t used_bytes = plan_.memory.measured(*model_);
  validation_.reset();
  plan_.task.reset();
  feed_.reset();
  on_policy_.reset();
  plan_.scorer.reset();
  trainer_.reset();
  model_.reset();

  const bool takes_best =
      !stopped_ && config_.validation.keep_best && state_.best_step != RunState::kNoBest;
  Outcome outcome{stopped_, takes_best ? state_.best_step : state_.step};
  if (!folder_) return outcome;
  outcome.metrics = outcome.step > 0 ? folder_->metrics_of(outcome.step) : Json{{"step", 0}};
  if (stopped_) return outcome;
  if (takes_best && outcome.step == 0) {
    note("warning: no step did better on the validation data than the start. Try a lower --lr.");
    if (plan_.validation_data) outcome.metrics["eval_loss"] = state_.best_loss;
    const Json first = folder_->metrics_of(1);
    for (const auto& [name, value] : first.items()) {
      if (name.starts_with(kStartPrefix)) outcome.metrics[name.substr(kStartPrefix.size())] = value;
    }
  }
  write_model(outcome.step);
  write_model_card(config_.out, run_settings(config_, plan_, files_, worker_),
                   folder_->metrics_of(1), outcome.metrics);
  note_predictions(plan_, step_seconds_, used_bytes);
  return outcome;
}

// The model is put together from a checkpoint, so that no rank ever holds all of it.
void Session::write_model(int64_t step) {
  const uint64_t seed = config_.data.seed;
  const RegionSource weights =
      step > 0 ? read_checkpoint(checkpoints_.path_of(step), kMasterWeights)
               : start_weights(plan_.trainer, stored_weights(config_.model, files_), seed);
  publish_model(config_.out, files_, weights, storage_type(plan_.trainer.dtype), seed);
  folder_->remove_replaced();
  if (config_.checkpoints.keep == 0)
    Checkpoints::remove_from(Path(config_.out) / RunFolder::kCheckpoints);
  note("wrote the {} of step {} to {}", files_.lora.rank > 0 ? "adapter" : "model", step,
       config_.out);
}

}  // namespace weft
