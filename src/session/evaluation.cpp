#include "session/evaluation.h"

#include <cmath>

#include "core/error.h"
#include "data/open.h"
#include "session/layout_choice.h"
#include "session/memory_fit.h"
#include "session/model_setup.h"
#include "train/feed.h"
#include "train/logprob_loss.h"

namespace weft {
namespace {

// The model scores each side just as DPO's reference model would.
PairScores score_pairs(const Dataset& data, Trainer& trainer) {
  const Feed feed(data, trainer, 0, false);
  const MeshCoordinate& place = trainer.groups().place;
  const bool has_losses = place.reports_losses();
  double sums[5] = {};
  auto& [pairs, likelier, likelier_per_token, chosen, rejected] = sums;
  ProgressLine progress;
  for (int64_t row = 0; row < data.rows(); row += feed.rows_per_step()) {
    progress.update(fmt::format("{}% evaluated", 100 * row / data.rows()));
    const std::vector<MicroBatch> micros = feed.step_at(row, data.rows());
    trainer.evaluate(micros);
    for (int64_t m = 0; m < std::ssize(micros) && has_losses; ++m) {
      const std::span<const float> logprobs = trainer.loss().logprobs(m);
      const std::vector<Side> sides = sides_of(micros[m].batch);
      for (size_t s = 0; s < sides.size(); s += 2) {
        const Side &better = sides[s], &worse = sides[s + 1];
        ++pairs;
        likelier += better.sum(logprobs) > worse.sum(logprobs) ? 1 : 0;
        likelier_per_token += better.mean(logprobs) > worse.mean(logprobs) ? 1 : 0;
        chosen += better.sum(logprobs);
        rejected += worse.sum(logprobs);
      }
    }
  }
  trainer.groups().world.sum_on_host(sums);
  return {std::llround(pairs), likelier / pairs, likelier_per_token / pairs, chosen / pairs,
          rejected / pairs};
}

}  // namespace

Evaluation evaluate_model(JobConfig config, LogSink sink, Rendezvous* rendezvous) {
  Log log{std::move(sink)};
  const LogScope log_scope(log);
  ModelFiles files = open_model(config.model);
  Worker worker(config, rendezvous);
  worker.make_groups(given_layout(config, files.config, worker.world().size()));
  TrainerSettings settings = trainer_settings(config, files, worker.precision());

  fit_data_to(files, config);
  if (config.data.kind == DataKind::kLabelled || config.data.kind == DataKind::kPrompts)
    config.data.kind = DataKind::kExamples;  // The loss is that of the good replies.
  config.data.split = Split::kTest;
  config.data.shuffle = false;
  config.data.keep_tail = true;
  const std::unique_ptr<Dataset> data = open_dataset(config.data);
  const bool has_pairs = data->kind() == DataKind::kPairs;
  if (has_pairs) settings.objective = &objective_for(DataKind::kPairs);
  settings.learns = false;
  settings.row_tokens = data->row_tokens();
  fit_to_memory(settings, config.step, worker.groups(), worker.device());
  const MemoryPlan memory = require_memory(settings, worker.groups().place, worker.device());
  if (settings.offload.weights)
    note("the weights don't fit {}, so they stay in the host's memory", worker.device().name);
  const auto model = make_model(worker.backend(), worker.groups(), settings, memory.arena);
  load_weights(*model, stored_weights(config.model, files), config.model);
  Trainer trainer(*model, settings);

  const auto require_finite = [&](double loss) {
    if (!std::isfinite(loss))
      fail("{}: the loss is not finite. Check the model's weights.", config.model.name);
  };
  if (has_pairs) {
    const PairScores scores = score_pairs(*data, trainer);
    require_finite(scores.chosen_logprob + scores.rejected_logprob);
    return {.pairs = scores};
  }
  const Totals totals = Feed(*data, trainer, 0, false).evaluate(0, data->rows());
  require_finite(totals.mean_loss());
  return {totals.mean_loss(), static_cast<int64_t>(totals.supervised)};
}

}  // namespace weft
