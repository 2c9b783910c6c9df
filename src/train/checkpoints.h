#pragma once

#include <future>
#include <optional>

#include "core/files.h"
#include "train/run_state.h"
#include "weights/weights.h"

namespace weft {

// A run's folder of checkpoints, step-N. Every rank calls each method that isn't static.
class Checkpoints {
 public:
  Checkpoints(Path folder, Backend& backend, Communicator& world, int64_t keep);

  Path path_of(int64_t step) const;
  std::vector<int64_t> steps() const;  // Newest first.

  // Its state, if it is there and whole. Neither changes anything on the disk.
  std::optional<RunState> verify(int64_t step);
  std::optional<RunState> find_newest();
  bool has_damaged() const;
  // Renames those that were found damaged, so that their steps can be saved again.
  void set_aside_damaged();

  // Sets the weights and the optimizer's state, under any layout. AdamW's moments may change
  // their number of bits, and any other change of optimizer is refused.
  void restore(int64_t step, Weights& weights) const;

  struct Saving {
    RunState state;
    Layout layout;
    std::vector<int64_t> protected_steps;       // These are kept however old they are.
    std::function<void(const Path&)> describe;  // Writes the model's description into a folder.
    bool overlaps = true;  // With the next steps, if the host has memory for a copy of the shard.
  };
  void save(Weights& weights, Saving saving);
  // Renames the checkpoint under way into place if all its shards are written, or when they are.
  void commit_if_ready();
  void commit();

  static bool exist_in(const Path& folder);
  // For --overwrite: an earlier run's checkpoints stay, renamed, until this one has its first.
  static void set_aside_all(const Path& folder);
  static void remove_from(const Path& folder);  // Other files there stay.

 private:
  Path folder_;
  Backend& backend_;
  Communicator& world_;
  int64_t keep_;
  std::vector<int64_t> damaged_;

  struct Pending {
    Saving saving;
    std::future<void> written;
  };
  std::optional<Pending> pending_;
};

}  // namespace weft
