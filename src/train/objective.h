#pragma once

// What training minimizes. Each objective is a file in objectives/, and the trainer names none.

#include "data/dataset.h"
#include "model/model.h"
#include "train/loss_settings.h"

namespace weft {

// A batch, with what its objective needs to know of it. The others leave those members empty.
struct MicroBatch {
  Batch batch;

  // Each side's log-probability under the model that training began with.
  std::vector<double> reference;
  double step_mean = 0;         // See Objective::look_ahead.
  std::vector<bool> is_prompt;  // For each supervised token, where a prompt's have targets too.

  std::vector<float> token_weights;  // For each supervised token, where a caller gives them.

  // Where the sides are completions that the model has sampled.
  struct Completions {
    std::vector<double> advantages, weights;  // For each. A weight multiplies its tokens' losses.
    // Each supervised token's log-probability before the first update from them, and under the
    // reference model.
    std::vector<float> old, reference;
  } completions;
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
  Rows rows;     // The supervised tokens.
  double items;  // In the whole step, on all ranks.
  bool learning;
  // Returns each token's loss: fp32 [1, rows]. Given weights of that shape, it also starts the
  // backward pass from the sum of weights * losses, and must then not be called again. Without a
  // criterion, the loss is the cross-entropy.
  std::function<Tensor(const Tensor& weights, const Criterion& criterion)> token_losses;
};

class ReferenceWeights;

// An objective at work in one trainer.
class Loss {
 public:
  virtual ~Loss() = default;

  // How many of Totals::items this batch has.
  virtual int64_t count(const Batch& batch) const = 0;
  // When learning, it must start the backward pass, from this micro-batch's share of the mean.
  virtual void score(const HeadInput& head) = 0;
  // Waits for the device, and returns this rank's sums of the loss and the metrics.
  virtual Totals collect() = 0;

  // Of the supervised tokens of a micro-batch of the last step or evaluation, if the loss reads
  // them, and this rank has the model's head.
  virtual std::span<const float> logprobs(int64_t /*micro_batch*/) const { return {}; }
  // If it has either of these, the job must fill it.
  virtual Weights* teacher_weights() { return nullptr; }
  virtual ReferenceWeights* reference_weights() { return nullptr; }
};

struct LossSetup {
  Model& model;
  const LossSettings& settings;
  DType precision;
  int64_t micro_batches, row_tokens;
};

class Trainer;

struct Objective {
  struct LearningRates {
    double from_scratch, fine_tuning, lora;
  };

  std::string_view name;  // As --objective takes it.
  DataKind data;
  LearningRates default_rates;
  bool needs_reference = false;  // MicroBatch::reference.
  bool has_temperature = false;  // --temperature is its own, and not validation's.
  std::unique_ptr<Loss> (*make_loss)(const LossSetup& setup);
  // Optional. Every rank calls it on a step's micro-batches before they are trained or evaluated.
  // It may change them, and evaluate other ones. Its result, less what it gave under the reference
  // model if there is one, is their step_mean.
  double (*look_ahead)(std::span<MicroBatch> micros, Trainer& trainer) = nullptr;
};

// In the order of their names.
std::span<const Objective> all_objectives();
const Objective& objective_named(std::string_view name);
// The one that such data calls for.
const Objective& objective_for(DataKind data);

template <class L>
std::unique_ptr<Loss> new_loss(const LossSetup& setup) {
  return std::make_unique<L>(setup);
}

}  // namespace weft
