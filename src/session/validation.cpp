#include "session/validation.h"

#include <cmath>
#include <nlohmann/json.hpp>

#include "core/error.h"
#include "formats/checksum.h"
#include "session/metrics.h"

namespace weft {

Validation::Validation(const JobConfig& config, const Dataset& data, Trainer& trainer,
                       Backend& backend, RunState& state)
    : config_(config),
      data_(data),
      backend_(backend),
      state_(state),
      feed_(data, trainer, 0, false) {}

void Validation::review_best(Checkpoints& checkpoints) {
  const ValidationOptions& options = config_.validation;
  const std::string now = fmt::format("{} {}", hex(data_.fingerprint()), rows());
  if (std::exchange(state_.validation, now) != now && state_.best_step != RunState::kNoBest) {
    if ((options.keep_best || options.patience > 0) && !config_.checkpoints.new_data) {
      refuse(
          "{} was validated on other rows, so its losses can't be compared with those to come. "
          "Give the validation data and --eval-steps that it had, or leave out --keep-best and "
          "--patience.",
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

int64_t Validation::rows() const {
  const int64_t steps = config_.validation.steps.value_or(INT32_MAX);
  return std::min(data_.rows(), steps * feed_.rows_per_step());
}

bool Validation::is_due(int64_t last_step) const {
  const int64_t every = config_.validation.every.value_or(ceil_div(last_step, 10));
  return state_.step % every == 0 || state_.step == last_step;
}

bool Validation::is_out_of_patience() const {
  const int64_t patience = config_.validation.patience;
  return patience > 0 && state_.evaluations_since_best >= patience;
}

Json Validation::measure() const {
  const Scope scope(backend_, "validation");
  Json metrics = Json::object();
  add_totals(metrics, "eval_", feed_.evaluate(rows()));
  return metrics;
}

Json Validation::measure_and_rank(bool step_was_skipped) {
  Json metrics = measure();
  const double loss = metrics["eval_loss"];
  note("step {}  validation loss {:.4f}", state_.step, loss);
  ++state_.evaluations_since_best;
  if (!step_was_skipped && std::isfinite(loss) &&
      (state_.best_step == RunState::kNoBest || loss < state_.best_loss)) {
    state_.best_step = state_.step;
    state_.best_loss = loss;
    state_.evaluations_since_best = 0;
  }
  return metrics;
}

}  // namespace weft
