#pragma once

#include "data/options.h"
#include "pretrained/model_files.h"
#include "session/step_size.h"

namespace weft {

struct RunOptions {
  Path out;
  bool from_scratch = false;
  bool resume = false, overwrite = false;
  bool new_data = false;  // A resume may go on with other data.
  bool tensorboard = false;
  DataOptions data;
  StepWishes wishes;
  TrainerSettings trainer;  // The run sets the objective and the step's shape.

  std::optional<int64_t> steps;
  std::optional<double> epochs;
  std::optional<double> lr;  // By default, one that suits the kind of run.
  double min_lr = 0;
  Decay decay = Decay::kCosine;
  std::optional<double> warmup;  // Steps or, below 1, a share of them.

  std::vector<std::string> eval_files;
  double eval_split = 0;
  std::optional<int64_t> eval_every, eval_steps;
  bool keep_best = false;
  int64_t patience = 0;

  int64_t save_every = 500;
  int64_t keep = 2;

  std::shared_ptr<Dataset> dataset, eval_dataset;  // Set by plan_run().
};

}  // namespace weft
