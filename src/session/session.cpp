#include "session/session.h"

#include <nlohmann/json.hpp>

#include "core/error.h"
#include "core/log.h"
#include "core/median.h"
#include "core/stop_signals.h"
#include "formats/checksum.h"
#include "pretrained/checkpoint_files.h"
#include "pretrained/model_writer.h"
#include "session/disk_space.h"
#include "train/identity.h"
#include "session/metrics.h"
#include "session/run_plan.h"
#include "train/start_weights.h"

namespace weft {
namespace {

constexpr int64_t kMostSkippedInARow = 5;

double default_lr(const RunOptions& options) {
  const bool dpo = options.trainer.objective == Objective::kDpo;
  if (options.trainer.lora.rank > 0) return dpo ? 2e-5 : 2e-4;
  if (options.from_scratch) return 6e-4;
  return dpo ? 1e-6 : 5e-5;
}

int64_t warmup_steps(const RunOptions& options, int64_t steps) {
  if (!options.warmup) return options.decay == Decay::kConstant ? 0 : steps * 3 / 100;
  const double given = *options.warmup;
  return static_cast<int64_t>(given < 1 ? std::ceil(given * static_cast<double>(steps)) : given);
}

}  // namespace

Run::Run(ModelFiles model, RunOptions options, Backend& backend, Communicator& world)
    : model_(std::move(model)),
      options_(std::move(options)),
      backend_(backend),
      world_(world),
      checkpoints_(options_.out / RunFolder::kCheckpoints, backend, world, options_.keep) {
  if (world_.rank() == 0) folder_.emplace(options_.out, options_.resume, options_.overwrite);
  require_agreement(world_, {{"--resume", std::to_string(static_cast<int>(options_.resume))}});
  if (options_.resume) find_checkpoint();
}

void Run::find_checkpoint() {
  state_ = checkpoints_.find_newest().value_or(RunState());
  saved_step_ = state_.step;
  if (state_.step == 0 && checkpoints_.has_damaged() && !options_.overwrite) {
    refuse(
        "{} has no whole checkpoint to resume from, and is left as it is. {}Restore one, or pass "
        "--overwrite to start again.",
        options_.out.string(),
        model_files_in(options_.out).empty() ? ""
                                             : "Its finished model can be another run's --model. ");
  }
  if (options_.steps && *options_.steps < state_.step) {
    refuse(
        "--steps {}: {} has already reached step {}. To make a model of an earlier checkpoint, "
        "give "
        "its folder to weft export as --model.",
        *options_.steps, options_.out.string(), state_.step);
  }
}

TrainerSettings& Run::prepare(const Groups* groups) {
  const int ranks = groups != nullptr ? groups->place.layout.dp : world_.size();
  std::optional<Choices> kept = state_.choices;
  if (state_.step > 0 && !kept) kept = choices_of_version_1(options_, model_.config, ranks);
  options_.data.clock = shared_clock(world_);
  choices_ = plan_run(model_, options_, kept, ranks);
  if (groups != nullptr) {
    require_agreement(world_, describe_for_ranks(options_, groups->place.layout));
    fit_to_memory(options_.trainer, options_.wishes, *groups, backend_.info(),
                  kept ? std::optional(kept->batch) : std::nullopt);
  }
  return options_.trainer;
}

Json Run::train(const Groups& groups, std::optional<double> predicted_step_s) {
  const TrainerSettings& settings = options_.trainer;
  choices_.batch = settings.batch;
  choices_.step_rows = settings.batch * settings.accum * groups.place.layout.dp;
  state_.choices = choices_;
  require_agreement(world_, describe_for_ranks(options_, groups.place.layout));
  const MemoryPlan memory = require_memory(settings, groups.place, backend_.info());
  {
    // The model's files are mapped only until the weights are loaded.
    const RegionSource stored = options_.from_scratch ? RegionSource() : model_.read_weights();
    check_identity(stored);
    trainer_.emplace(backend_, groups, settings, memory.arena);
    feed_.emplace(*options_.dataset, *trainer_, options_.data.seed, options_.data.shuffle);
    if (options_.eval_dataset) {
      eval_feed_.emplace(*options_.eval_dataset, *trainer_, 0, false);
      review_best();
    }
    plan_steps();
    if (folder_) require_disk_space();
    announce(memory);
    load_weights(stored);
  }
  begin_record();
  const StopSignals signals;
  loop();
  const int64_t used = memory.measured(backend_, *trainer_);
  Json result = write_result();
  if (step_seconds_.empty()) return result;
  if (predicted_step_s) {
    note("a step: {:.4g} s predicted, {:.4g} s measured", *predicted_step_s, median(step_seconds_));
  }
  note("peak memory: {} predicted, {} measured", format_bytes(memory.total()), format_bytes(used));
  return result;
}

void Run::check_identity(const RegionSource& stored) {
  Identity identity = sampled_identity(options_, stored);
  require_agreement(world_, in_users_words(identity));
  // These read whole files, so one rank does it for all.
  const auto from_first_rank = [&](const auto& compute) {
    return first_ranks_text(world_, world_.rank() == 0 ? compute() : std::string());
  };
  if (!options_.from_scratch) {
    identity["all_weights"] =
        from_first_rank([&] { return model_.base_checksum() + model_.adapter_checksum(); });
  }
  identity["shards"] = from_first_rank([&] { return hex(options_.dataset->shards_checksum()); });
  require_same_run(state_, identity, model_.settings, options_);
  state_.job = identity;
  state_.config = model_.settings;
}

// The best step so far counts only if its loss is over the same rows, and it can be written.
void Run::review_best() {
  const std::string rows =
      fmt::format("{} {}", hex(options_.eval_dataset->fingerprint()), eval_end());
  if (std::exchange(state_.validation, rows) != rows && state_.best_step != RunState::kNoBest) {
    if ((options_.keep_best || options_.patience > 0) && !options_.new_data) {
      refuse(
          "{} was validated on other rows, so its losses can't be compared with those to come. "
          "Give the validation data and --eval-steps that it had, or leave out --keep-best and "
          "--patience.",
          options_.out.string());
    }
    state_.best_step = RunState::kNoBest;
    state_.evaluations_since_best = 0;
  }
  if (options_.keep_best && state_.best_step > 0 && state_.best_step != state_.step &&
      !checkpoints_.verify(state_.best_step)) {
    note(
        "warning: step {} was the best so far, and has no checkpoint. The best of the steps to "
        "come is kept.",
        state_.best_step);
    state_.best_step = RunState::kNoBest;
  }
}

// The run ends after --steps or --epochs, whichever comes first.
void Run::plan_steps() {
  const RunOptions& o = options_;
  const int64_t per_step = feed_->rows_per_step();
  end_ = o.steps ? state_.position + (*o.steps - state_.step) * per_step : INT64_MAX;
  if (o.epochs || !o.steps) {
    const double rows = o.epochs.value_or(choices_.epochs) * static_cast<double>(o.dataset->rows());
    end_ = std::min(end_, static_cast<int64_t>(std::ceil(rows)));
  }
  const int64_t steps =
      state_.step + ceil_div(std::max<int64_t>(end_ - state_.position, 0), per_step);
  rate_ = {o.decay, o.lr.value_or(default_lr(o)), o.min_lr, warmup_steps(o, steps), steps};
  if (o.decay != Decay::kConstant && rate_.least > rate_.peak)
    refuse("--min-lr {} is above the peak rate of {}. Lower it, or raise --lr.", rate_.least,
           rate_.peak);
}

int64_t Run::eval_end() const {
  return std::min(options_.eval_dataset->rows(),
                  options_.eval_steps.value_or(INT32_MAX) * eval_feed_->rows_per_step());
}

int64_t Run::count_parameters(bool of_adapter) const {
  int64_t total = 0;
  for (const Weight& weight : list_weights(model_.config, model_.lora, of_adapter))
    total += weight.rows * weight.cols;
  return total;
}

void Run::require_disk_space() const {
  const bool is_adapter = model_.lora.rank > 0;
  const int64_t trained = count_parameters(is_adapter), every = options_.save_every;
  DiskNeed need{.checkpoint = trained * Checkpoints::kBytesPerParameter,
                .model = trained * (is_adapter ? 4 : size_of(storage_type(options_.trainer.dtype))),
                .shards = world_.size(),
                .to_keep = std::max<int64_t>(options_.keep, 1)};
  if (state_.step < rate_.steps)
    need.to_save = 1 + (every > 0 ? (rate_.steps - 1) / every - state_.step / every : 0);
  for (const int64_t step : checkpoints_.steps()) {
    if (state_.step > 0) {
      ++need.held;
    } else {
      need.replaced.push_back(checkpoints_.path_of(step));
    }
  }
  require_room(options_.out, options_.out / RunFolder::kCheckpoints, need);
}

void Run::announce(const MemoryPlan& memory) const {
  const TrainerSettings& t = options_.trainer;
  const auto count = [&](bool of_adapter) {
    return format_count(static_cast<double>(count_parameters(of_adapter)));
  };
  note("{} with {} parameters{}, in {} on {} ({}){}, in {}", t.model.family, count(false),
       t.lora.rank > 0 ? fmt::format(" and {} of LoRA", count(true)) : "", name_of(t.dtype),
       backend_.info().name, backend_.info().description,
       world_.size() > 1 ? ", " + trainer_->groups().place.layout.text() : "",
       format_bytes(memory.total()));
  if (const std::string chosen = describe_choices(options_, choices_); !chosen.empty())
    note("chosen for this job: {}", chosen);
  note("{} rows of up to {} tokens, {} a step, for {} steps{}", options_.dataset->rows(),
       options_.dataset->row_tokens(), feed_->rows_per_step(), rate_.steps,
       state_.step > 0 ? fmt::format("; resuming after step {}", state_.step) : "");
}

void Run::load_weights(const RegionSource& stored) {
  ParameterStore& store = trainer_->model().store();
  set_start_weights(store, stored, options_.data.seed);
  store.publish();
  if (options_.trainer.objective == Objective::kDpo) {
    feed_->score_reference(state_.position, end_);
    if (eval_feed_) eval_feed_->score_reference(0, eval_end());
  }
  if (state_.step == 0) return;
  checkpoints_.restore(state_.step, store);
  store.publish();
}

// Nothing in --out changes before this.
void Run::begin_record() {
  checkpoints_.set_aside_damaged();
  if (!folder_) return;
  folder_->continue_from(state_.step);
  folder_->write_settings(run_settings(model_, options_, *trainer_, backend_.info(), rate_));
  if (state_.step < rate_.steps && !model_files_in(options_.out).empty())
    note("the model in {} stays the earlier one until this run ends", options_.out.string());
  if (options_.tensorboard) folder_->start_events(state_.step + 1);
}

bool Run::out_of_patience() const {
  return options_.patience > 0 && state_.evaluations_since_best >= options_.patience;
}

void Run::loop() {
  TrainingProgress progress(state_.step, rate_.steps);
  while (state_.step < rate_.steps && !out_of_patience()) {
    const Json line = take_step();
    if (folder_) folder_->append_metrics(line);
    progress.show(line);

    const bool is_last = state_.step == rate_.steps;
    if (skipped_in_a_row_ == kMostSkippedInARow || (skipped_in_a_row_ > 0 && is_last)) {
      checkpoints_.commit();
      fail(
          "the loss or the gradient is not finite at step {}, so training stops, and {}. Lower "
          "--lr, or check the model's weights.",
          state_.step,
          saved_step_ > 0 ? fmt::format("the checkpoint of step {} stands", saved_step_)
                          : "nothing was saved");
    }
    double stops = StopSignals::requested() ? 1 : 0;
    world_.sum_on_host({&stops, 1});
    if (stops > 0 && !is_last) {
      save(true);
      fail("stopped by a signal, with a checkpoint of step {}. Add --resume to go on.",
           state_.step);
    }
    const bool is_best = options_.keep_best && state_.best_step == state_.step;
    const bool due = is_best || (options_.save_every > 0 && state_.step % options_.save_every == 0);
    if (due && skipped_in_a_row_ == 0) save(is_last);
    checkpoints_.commit_if_ready();
  }
  if (out_of_patience())
    note("stopping early: validation has not improved since step {}", state_.best_step);
}

Json Run::take_step() {
  // The start competes for the best model too.
  const Json start = eval_feed_ && state_.step == 0 ? validate() : Json();
  const double lr = rate_.at(++state_.step);
  const Stopwatch watch;
  const Scope scope(backend_, fmt::format("step {}", state_.step));
  const StepResult result =
      trainer_->step(feed_->step_at(state_.position, end_), state_.updates + 1, lr);
  backend_.finish();
  state_.position = std::min(end_, state_.position + feed_->rows_per_step());
  state_.tokens += static_cast<int64_t>(result.totals.tokens);
  state_.updates += result.applied ? 1 : 0;
  skipped_in_a_row_ = result.applied ? 0 : skipped_in_a_row_ + 1;
  step_seconds_.push_back(watch.seconds());
  Json line = metrics_line(state_, result, lr, step_seconds_.back(), backend_.peak_bytes());
  line["epoch"] = static_cast<double>(state_.position) / options_.dataset->rows();
  if (!start.is_null()) line[kStartLoss] = start["eval_loss"];

  const int64_t every = options_.eval_every.value_or(ceil_div(rate_.steps, 10));
  if (eval_feed_ && (state_.step % every == 0 || state_.step == rate_.steps))
    line.update(validate());
  return line;
}

Json Run::validate() {
  const Scope scope(backend_, "validation");
  const Totals totals = eval_feed_->evaluate(eval_end());
  const double loss = totals.mean_loss();
  note("step {}  validation loss {:.4f}", state_.step, loss);
  ++state_.evaluations_since_best;
  if (skipped_in_a_row_ == 0 && std::isfinite(loss) &&
      (state_.best_step == RunState::kNoBest || loss < state_.best_loss)) {
    state_.best_step = state_.step;
    state_.best_loss = loss;
    state_.evaluations_since_best = 0;
  }
  Json fields = Json::object();
  add_totals(fields, "eval_", totals);
  return fields;
}

void Run::save(bool is_last) {
  if (const int64_t before = std::exchange(saved_step_, state_.step); before != state_.step) {
    if (folder_) folder_->sync_metrics();
    // Where a step was skipped, the weights may be at fault, so the checkpoint before stays.
    checkpoints_.save(trainer_->model().store(),
                      {.state = state_,
                       .layout = trainer_->groups().place.layout,
                       .protected_steps = {options_.keep_best ? state_.best_step : 0,
                                           skipped_in_a_row_ > 0 ? before : 0},
                       .describe =
                           [this](const Path& folder) {
                             write_description(folder, model_,
                                               storage_type(options_.trainer.dtype));
                           },
                       .overlaps = !is_last && !backend_.info().uses_host_memory});
  }
  if (is_last) checkpoints_.commit();
}

// The model is put together from a checkpoint, so no rank ever holds all of it.
Json Run::write_result() {
  save(true);
  if (!folder_) return {};
  eval_feed_.reset();
  feed_.reset();
  trainer_.reset();
  const bool takes_best = options_.keep_best && state_.best_step != RunState::kNoBest;
  const int64_t step = takes_best ? state_.best_step : state_.step;
  if (step == 0) {
    note("warning: no step did better on the validation data than the start. Try a lower --lr.");
  }
  const RegionSource weights =
      step > 0 ? read_checkpoint(checkpoints_.path_of(step), kMasterWeights)
               : start_weights(options_.trainer,
                               options_.from_scratch ? RegionSource() : model_.read_weights(),
                               options_.data.seed);
  publish_model(options_.out, model_, weights, storage_type(options_.trainer.dtype),
                options_.data.seed);
  folder_->remove_replaced();
  if (options_.keep == 0) Checkpoints::remove_from(options_.out / RunFolder::kCheckpoints);
  note("wrote the {} of step {} to {}", model_.lora.rank > 0 ? "adapter" : "model", step,
       options_.out.string());
  return step > 0 ? folder_->metrics_of(step) : Json{{"step", 0}, {"eval_loss", state_.best_loss}};
}

}  // namespace weft
