#pragma once

// All that a resume needs beside the weights and the optimizer's moments.

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "pretrained/new_tokens.h"

namespace weft {

// What a resumed run may not change. Checkpoints store it, so its keys, and what goes into each
// value, are part of their format.
using Identity = std::map<std::string, std::string>;

// What the run was given or chose at its start, and keeps on a resume unless an option says
// otherwise.
struct Choices {
  std::optional<int64_t> seq;
  int64_t row_length = 0;
  int64_t step_rows = 0;  // On all ranks.
  int64_t batch = 0;
  int64_t epochs = 1;  // Without --steps or --epochs.
  std::string clock;   // As DataOptions has it.
  NewTokens new_tokens;
};

struct RunState {
  static constexpr int64_t kNoBest = -1;

  int64_t step = 0;
  int64_t updates = 0;   // The steps that weren't skipped.
  int64_t position = 0;  // Rows taken, over all epochs.
  int64_t tokens = 0;
  int64_t best_step = kNoBest;  // Of the lowest validation loss so far. 0 is the start.
  double best_loss = 0;
  int64_t evaluations_since_best = 0;
  std::string validation;  // A fingerprint of the rows that best_loss is over.
  Identity job;
  // Version 1 stored neither.
  std::optional<Settings> config;
  std::optional<Choices> choices;
};

// To and from the fields of checkpoint.json, of any version.
Json to_manifest(const RunState& state);
RunState from_manifest(const Json& manifest);

}  // namespace weft
