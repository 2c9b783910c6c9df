#include "session/evaluation.h"

#include <cmath>

#include "core/error.h"
#include "data/open.h"
#include "session/layout_choice.h"
#include "session/model_setup.h"
#include "session/step_size.h"
#include "train/feed.h"

namespace weft {

Evaluation evaluate_model(JobConfig config, LogSink sink, Rendezvous* rendezvous) {
  Log log{std::move(sink)};
  const LogScope log_scope(log);
  ModelFiles files = open_model(config.model);
  Worker worker(config, rendezvous);
  worker.make_groups(given_layout(config, files.config, worker.world().size()));
  TrainerSettings settings = trainer_settings(config, files, worker.precision());

  fit_data_to(files, config);
  config.data.split = Split::kTest;
  config.data.shuffle = false;
  config.data.keep_tail = true;
  const std::unique_ptr<Dataset> data = open_dataset(config.data);
  if (objective_of(config, data->kind()).needs_reference) {
    refuse(
        "--data has preference pairs, whose loss needs a reference model. Give them to train as "
        "--eval-data, or pass --objective sft for the chosen replies' loss.");
  }
  settings.learns = false;
  settings.row_tokens = data->row_tokens();
  fit_to_memory(settings, config.step, worker.groups(), worker.device());
  const MemoryPlan memory = require_memory(settings, worker.groups().place, worker.device());
  const auto model = make_model(worker.backend(), worker.groups(), settings, memory.arena);
  load_weights(*model, stored_weights(config.model, files), config.model);
  Trainer trainer(*model, settings);

  const Totals totals = Feed(*data, trainer, 0, false).evaluate(data->rows());
  if (!std::isfinite(totals.mean_loss()))
    fail("{}: the loss is not finite. Check the model's weights.", config.model.name);
  return {totals.mean_loss(), static_cast<int64_t>(totals.supervised)};
}

}  // namespace weft
