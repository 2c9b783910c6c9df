#pragma once

#include "model/model.h"
#include "model/tape/offloading.h"
#include "parallel/schedule.h"
#include "train/balance.h"
#include "train/objective.h"
#include "train/optimizer.h"

namespace weft {

// All that decides a step's shapes and arithmetic.
struct TrainerSettings {
  ModelConfig model;
  Lora lora;
  DType dtype = DType::kF32;  // Of the matmuls. See storage_type().
  int64_t batch = 1, row_tokens = 0, accum = 1;
  Recompute recompute = Recompute::kNone;
  std::optional<int64_t> recompute_layers;  // Only so many, the first of each chunk.
  int64_t mlp_tile = 0;                     // As Pass has it.
  Offload offload;
  bool generates = false;  // An Engine takes turns with the trainer.
  bool learns = true;      // False for evaluation alone, which needs no gradients.
  const Objective* objective = &objective_for(DataKind::kStream);
  LossSettings loss;
  BalanceScope balance = BalanceScope::kStep;
  OptimizerSettings optimizer;
  uint64_t seed = 0;  // For dropout.

  int64_t capacity() const { return batch * row_tokens; }

  // For a plan made without the data: both sides of a pair may have --seq tokens.
  int64_t sequences_in_row() const { return objective->data == DataKind::kPairs ? 2 : 1; }
  int64_t seq() const { return row_tokens / sequences_in_row(); }
  void expect(const Objective& wanted) {
    row_tokens = seq();
    objective = &wanted;
    row_tokens *= sequences_in_row();
  }
};

struct StepResult {
  Totals totals;
  double gradient_norm = 0;
  bool applied = false;  // False when the loss or a gradient wasn't finite.
  std::optional<ExpertLoad> experts;
};

// The model that such a trainer needs. `arena_bytes` comes from plan_memory().
std::unique_ptr<Model> make_model(Backend& backend, const Groups& groups,
                                  const TrainerSettings& settings, int64_t arena_bytes);

// One rank's share of the training step, under any layout and on any back end.
class Trainer {
 public:
  // It borrows `model`, and adds the optimizer's state to its weights.
  Trainer(Model& model, TrainerSettings settings);

  // Each takes this rank's `accum` micro-batches, some perhaps empty, and every rank calls it.
  // `update` counts from 1.
  StepResult step(std::span<const MicroBatch> micros, int64_t update, double lr);
  Totals evaluate(std::span<const MicroBatch> micros);
  // The two halves of step(). On one rank, the gradients of several calls add up until apply().
  StepResult differentiate(std::span<const MicroBatch> micros, int64_t update);
  // Updates the weights, or discards the gradients and returns false if `last` isn't finite.
  bool apply(const StepResult& last, int64_t update, double lr);

  // For the simulator: the work from one update to the next, which is a step that begins with the
  // end of the one before. `schedule_hook` takes the schedule's place: it has each sweep's actions
  // done.
  using Perform = std::function<void(const Action&)>;
  using ScheduleHook = std::function<void(bool with_backward, const Perform&)>;
  void trace(std::span<const MicroBatch> micros, ScheduleHook schedule_hook);

  Loss& loss() const { return *loss_; }
  const TrainerSettings& settings() const { return settings_; }
  const Groups& groups() const { return groups_; }

 private:
  enum class Purpose : uint8_t { kCountRouting, kEvaluate, kLearn };

  struct InFlight;

  void draw_dropout(std::span<const MicroBatch> micros, int64_t update);
  void follow_schedule(bool with_backward, const Perform& perform);
  TokenShare share_of(const MicroBatch& micro) const;
  Rows own_tokens(const MicroBatch& micro) const;
  Totals count(std::span<const MicroBatch> micros) const;
  void count_routing(std::span<const MicroBatch> micros, const Totals& all);
  // It leaves out the first `skipped` micro-batches, which are none or one.
  void sweep(std::span<const MicroBatch> micros, const Totals& all, Purpose purpose,
             int skipped = 0);
  void forward(const Action& action, const MicroBatch& micro, const Totals& all, Purpose purpose,
               InFlight& flight);
  void collect(Totals& totals);

  Model& model_;
  const Groups& groups_;
  TrainerSettings settings_;
  std::vector<Tensor> rope_tables_;
  PinnedPool pinned_;
  std::unique_ptr<Loss> loss_;
  std::optional<Optimizer> optimizer_;
  std::optional<Balancer> balancer_;
  std::vector<DropoutDraw> dropout_;  // For each micro-batch of the step, if there is dropout.
  std::vector<Action> schedules_[2];  // Forward alone, and with backward.
  ScheduleHook schedule_hook_ = std::bind_front(&Trainer::follow_schedule, this);
};

}  // namespace weft
