#include "session/validation.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "formats/checksum.h"
#include "session/metrics.h"

namespace weft {

Validation::Validation(const JobConfig& config, const RunPlan& plan, Model& model, Trainer& trainer,
                       RunState& state, RunFolder* folder)
    : config_(config),
      data_(plan.validation_data.get()),
      task_(plan.task.get()),
      model_(model),
      state_(state),
      folder_(folder) {
  if (data_ != nullptr) feed_.emplace(*data_, trainer, 0, false);
}

void Validation::score_reference() {
  for (const DataPart& part : parts()) feed_->score_reference(part.begin, part.end);
}

void Validation::review_best(Checkpoints& checkpoints) {
  const ValidationOptions& options = config_.validation;
  std::string now = feed_ ? fmt::format("{} {}", hex(data_->fingerprint()), rows()) : "";
  if (task_ != nullptr) now += " " + task_->fingerprint();
  if (std::exchange(state_.validation, now) != now && state_.best_step != RunState::kNoBest) {
    if ((options.keep_best || options.patience > 0) && !config_.checkpoints.new_data) {
      refuse(
          "{} was validated on other rows or in another way, so its results can't be compared with "
          "those to come. Give the validation data, --eval-steps, --metric and generation options "
          "that it had, or leave out --keep-best and --patience.",
          config_.out);
    }
    state_.best_step = RunState::kNoBest;
    state_.evaluations_since_best = 0;
  }
  if (options.keep_best && state_.best_step > 0 && state_.best_step != state_.step &&
      !checkpoints.verify(state_.best_step)) {
    note(
        "warning: step {} was the best so far, and has no checkpoint. The best of the steps to "
        "come is kept.",
        state_.best_step);
    state_.best_step = RunState::kNoBest;
  }
}

std::vector<DataPart> Validation::parts() const {
  if (!feed_) return {};
  const int64_t most = config_.validation.steps.value_or(INT32_MAX) * feed_->rows_per_step();
  std::vector<DataPart> parts = data_->parts();
  for (DataPart& part : parts) part.end = part.begin + std::min(part.size(), most);
  std::erase_if(parts, [](const DataPart& part) { return part.size() == 0; });
  return parts;
}

int64_t Validation::rows() const {
  int64_t sum = 0;
  for (const DataPart& part : parts()) sum += part.size();
  return sum;
}

Json Validation::measure_losses() const {
  Json losses = Json::object(), by_source = Json::object();
  Totals all;
  for (const DataPart& part : parts()) {
    const Totals own = feed_->evaluate(part.begin, part.end);
    all += own;
    by_source["eval_loss/" + part.name] = own.mean_loss();
  }
  if (feed_) add_totals(losses, "eval_", all);
  if (by_source.size() > 1) losses.update(by_source);
  return losses;
}

bool Validation::is_due(int64_t last_step) const {
  const int64_t every = config_.validation.every.value_or(ceil_div(last_step, 10));
  return state_.step % every == 0 || state_.step == last_step;
}

bool Validation::is_out_of_patience() const {
  const int64_t patience = config_.validation.patience;
  return patience > 0 && state_.evaluations_since_best >= patience;
}

Json Validation::Measurement::fields() const {
  Json all = losses;
  if (!task) return all;
  all["eval_cut_off"] = task->counts.cut_off_share();
  require_free_names(task->means, "eval_", all);
  for (const auto& [name, mean] : task->means.items()) all["eval_" + name] = mean;
  return all;
}

Validation::Measurement Validation::take_measurement() const {
  constexpr size_t kKeptSamples = 16;
  const Scope scope(model_.weights.backend(), "validation");
  Measurement measurement;
  measurement.losses = measure_losses();
  // A model whose loss has overflowed can't generate.
  if (task_ == nullptr || !std::isfinite(measurement.losses.value("eval_loss", 0.0)))
    return measurement;
  measurement.task = task_->measure(model_, [&](const Json& reply) {
    if (measurement.samples.size() < kKeptSamples) measurement.samples.push_back(reply);
  });
  return measurement;
}

// A higher score by the first metric wins, and among equal scores a lower loss.
void Validation::rank(const Measurement& measurement, bool step_was_skipped) {
  const auto& [losses, task, samples] = measurement;
  const double loss = losses.value("eval_loss", 0.0);
  note("step {}  validation {}{}", state_.step,
       feed_ ? fmt::format("loss {:.4f}{}", loss, task ? ", " : "") : "", task ? task->text() : "");
  const std::string warning = task ? task->counts.warning(config_.generation.max_tokens) : "";
  if (!warning.empty() && (state_.step == 0 || !std::exchange(has_warned_, true)))
    log_line(warning);

  ++state_.evaluations_since_best;
  const double score = task ? task->first_mean().value_or(NAN) : 0;
  const bool is_best = !step_was_skipped && std::isfinite(loss) && std::isfinite(score) &&
                       (state_.best_step == RunState::kNoBest || score > state_.best_score ||
                        (score == state_.best_score && loss < state_.best_loss));
  if (is_best) {
    state_.best_step = state_.step;
    state_.best_loss = loss;
    state_.best_score = score;
    state_.evaluations_since_best = 0;
  }

  for (const Json& sample : samples) {
    Json line = {{"step", state_.step}, {"kept", is_best || !config_.validation.keep_best}};
    line.update(sample);
    folder_->append_sample(RunFolder::kEvalSamples, std::move(line));
  }
}

Json Validation::measure_and_rank(bool step_was_skipped) {
  const Measurement measurement = take_measurement();
  Json fields = measurement.fields();
  rank(measurement, step_was_skipped);
  return fields;
}

Json Validation::measure_start() {
  const Measurement measurement = take_measurement();
  const Json all = measurement.fields();
  rank(measurement, false);
  Json fields = Json::object();
  for (const auto& [name, value] : all.items()) {
    if (name.starts_with("eval_loss") || !measurement.losses.contains(name))
      fields[std::string(kStartPrefix) + name] = value;
  }
  return fields;
}

}  // namespace weft
