#pragma once

// What training minimizes. Each objective is a file in objectives/, and the trainer names none.

#include "data/dataset.h"
#include "model/inputs.h"

namespace weft {

struct MicroBatch {
  Batch batch;
  std::vector<float> reference;  // If the objective needs it: see Loss::reference_of().
};

// Sums over all ranks' micro-batches.
struct Totals {
  double tokens = 0, supervised = 0;
  double items = 0;  // What the loss and the metrics are means over, such as tokens or pairs.
  double loss = 0;
  std::vector<std::pair<std::string, double>> metrics;  // The objective's own, by name.

  double mean_loss() const { return loss / items; }
  Totals& operator+=(const Totals& other);
};

// One micro-batch at the model's head.
struct HeadInput {
  int64_t index;  // Among the step's micro-batches.
  const MicroBatch& micro;
  const Inputs& inputs;
  Rows rows;     // The supervised tokens.
  double items;  // In the whole step, on all ranks.
  bool learning;
  // Returns each token's cross-entropy: fp32 [1, rows]. Given weights of that shape, it also starts
  // the backward pass from the sum of weights * losses, and must then not be called again.
  std::function<Tensor(const Tensor& weights)> token_losses;
};

// An objective at work in one trainer. It keeps its results on the device until the step is over.
class Loss {
 public:
  virtual ~Loss() = default;

  // How many of Totals::items this batch has.
  virtual int64_t count(const Batch& batch) const = 0;
  // When learning, it must start the backward pass, from this micro-batch's share of the mean.
  virtual void score(const HeadInput& head) = 0;
  // Waits for the device, and returns this rank's sums of the loss and the metrics.
  virtual Totals collect(std::span<const MicroBatch> micros) = 0;

  // If the objective compares with the model that training starts from: a number for each side of a
  // micro-batch that has just been evaluated without a reference. It comes back with the same rows.
  virtual std::span<const float> reference_of(int64_t /*micro_batch*/) const { return {}; }
};

struct LossSettings {
  int64_t micro_batches = 1, capacity = 0;
  double beta = 0.1;  // How strongly the model is held to its reference.
};

struct Objective {
  struct LearningRates {
    double from_scratch, fine_tuning, lora;
  };

  std::string_view name;  // As --objective takes it.
  DataKind data;
  LearningRates default_rates;
  bool needs_reference = false;
  std::unique_ptr<Loss> (*make_loss)(Backend& backend, const LossSettings& settings);
};

// In the order of their names.
std::span<const Objective> all_objectives();
// The one that such data calls for.
const Objective& objective_for(DataKind data);

}  // namespace weft
