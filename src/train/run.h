#pragma once

#include "data/options.h"
#include "model/model_files.h"
#include "train/trainer.h"

namespace weft {

struct RunOptions {
  Path out;
  bool from_scratch = false;
  bool resume = false, overwrite = false;
  bool tensorboard = false;
  DataOptions data;
  TrainerSettings trainer;  // The run sets row_tokens and objective, from the data.

  std::optional<int64_t> steps;
  std::optional<double> epochs;  // With neither, one epoch.
  std::optional<double> lr;      // By default, one that suits the kind of run.
  double min_lr = 0;
  Decay decay = Decay::kCosine;
  std::optional<int64_t> warmup;

  std::vector<std::string> eval_files;
  double eval_split = 0;
  std::optional<int64_t> eval_every, eval_steps;
  bool keep_best = false;
  int64_t patience = 0;

  int64_t save_every = 500;
  int64_t keep = 2;

  std::optional<double> predicted_step_s;          // To be set beside what is measured.
  std::shared_ptr<Dataset> dataset, eval_dataset;  // Set by open_data().
};

// Reads the data, and fits the trainer's settings to it. train() does this unless it has been done.
void open_data(ModelFiles& model, RunOptions& options);

// Trains, and leaves the model in `out`. Every rank calls it. Returns the last line of
// metrics.jsonl, on rank 0. SIGINT and SIGTERM make it save a checkpoint and fail.
std::string train(ModelFiles model, RunOptions options, Backend& backend, const Groups& groups);

// Gives each weight its stored value, or a random one where it has none. publish() must follow.
void set_start_weights(ParameterStore& store, const RegionSource& stored, uint64_t seed);

}  // namespace weft
