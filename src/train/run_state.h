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

// What the run was given or chose at its start. A resume keeps it unless an option says otherwise.
struct Choices {
  std::optional<int64_t> seq;
  int64_t row_length = 0;
  int64_t step_rows = 0;  // The rows of a step, over all ranks.
  int64_t batch = 0;
  int64_t mlp_tile = 0;
  int64_t epochs = 1;  // Used when neither --steps nor --epochs is given.
  std::string clock;   // The time that chat templates see. See DataOptions::clock.
  NewTokens new_tokens;
};

struct RunState {
  static constexpr int64_t kNoBest = -1;

  int64_t step = 0;
  int64_t updates = 0;   // The steps that weren't skipped.
  int64_t position = 0;  // Rows taken, over all epochs.
  int64_t tokens = 0;
  int64_t best_step = kNoBest;  // The step that validated best. 0 is the start.
  double best_loss = 0;
  double best_score = 0;  // By the first metric, which outranks the loss. 0 without one.
  int64_t evaluations_since_best = 0;
  std::string validation;  // A fingerprint of what those two were measured on.
  Identity job;
  // Checkpoints of version 1 have neither of these.
  std::optional<Settings> config;
  std::optional<Choices> choices;
};

// To and from the fields of checkpoint.json, of any version.
Json to_manifest(const RunState& state);
RunState from_manifest(const Json& manifest);

}  // namespace weft
