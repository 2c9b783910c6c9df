#pragma once

#include <unordered_map>

#include "data/sampler.h"
#include "train/trainer.h"

namespace weft {

// Deals a dataset's rows to this rank's micro-batches. Positions count rows over all epochs.
class Feed {
 public:
  Feed(const Dataset& data, Trainer& trainer, uint64_t seed, bool shuffle);

  // All ranks' rows in a step, which are no more than the data has.
  int64_t rows_per_step() const;
  // The step that begins at `position`, and takes nothing from `end` on.
  std::vector<MicroBatch> step_at(int64_t position, int64_t end) const;

  // The model's totals over the positions [begin, end).
  Totals evaluate(int64_t begin, int64_t end) const;

  // If the objective needs a reference model, takes the model as it is now for that, and scores the
  // rows that this rank will meet in [begin, end).
  void score_reference(int64_t begin, int64_t end);

 private:
  std::vector<MicroBatch> rows_at(int64_t position, int64_t end) const;
  // Calls visit(micro-batch, row) for this rank's rows of a step.
  void for_own_rows(int64_t position, int64_t end,
                    const std::function<void(int64_t, int64_t)>& visit) const;

  const Dataset& data_;
  Trainer& trainer_;
  Sampler sampler_;
  std::unordered_map<int64_t, std::vector<double>> reference_;  // By row.
  std::unordered_map<int64_t, double> reference_means_;  // Of Objective::look_ahead, by position.
};

}  // namespace weft
