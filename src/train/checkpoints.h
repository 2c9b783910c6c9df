#pragma once

#include <future>
#include <optional>

#include "core/files.h"
#include "parallel/parameter_store.h"
#include "train/identity.h"

namespace weft {

// Where a run stands. With the weights and moments, it is all that a resume needs.
struct RunState {
  int64_t step = 0;
  int64_t updates = 0;   // The steps that weren't skipped.
  int64_t position = 0;  // Rows taken, over all epochs.
  int64_t tokens = 0;
  int64_t best_step = 0;  // Of the lowest validation loss so far, or 0.
  double best_loss = 0;
  int64_t evaluations_since_best = 0;
  std::string validation;  // A fingerprint of the rows that best_loss is over.
  Identity job;
};

// A folder of checkpoints, step-N, in the format of docs/training.md. Every rank calls each method.
class Checkpoints {
 public:
  static constexpr int kVersion = 1;

  Checkpoints(Path folder, Backend& backend, const Groups& groups, int64_t keep);

  // Its state, if it is there and whole. A damaged one is set aside.
  std::optional<RunState> verify(int64_t step) const;
  std::optional<RunState> find_newest();
  // Sets the master weights and the moments, under any layout.
  void restore(int64_t step, ParameterStore& store) const;
  RegionSource weights(int64_t step) const;

  // Copies this rank's shard to the host and writes it in the background, if memory allows.
  // `protected_step` is kept however old it is.
  void save(ParameterStore& store, const RunState& state, int64_t protected_step);
  // Renames the checkpoint under way into place if all its shards are written, or when they are.
  void commit_if_ready();
  void commit();

  static bool exist_in(const Path& folder);
  static void remove_from(const Path& folder);  // Other files there stay.

 private:
  Path path_of(int64_t step) const;
  RegionSource read(int64_t step, std::string_view kind) const;

  Path folder_;
  Backend& backend_;
  const Groups& groups_;
  int64_t keep_;

  struct Pending {
    RunState state;
    int64_t protected_step;
    std::future<void> written;
  };
  std::optional<Pending> pending_;
};

}  // namespace weft
