// Direct preference optimization. A pair's loss is -log sigmoid(margin), where the margin is beta *
// (the chosen reply's gain in log-probability over the reference - the rejected one's).

#include "train/objective.h"

namespace weft {
namespace {

class PreferenceLoss : public Loss {
 public:
  PreferenceLoss(Backend& backend, const LossSettings& settings)
      : backend_(backend),
        beta_(static_cast<float>(settings.beta)),
        side_losses_(backend.zeros(DType::kF32, settings.micro_batches, settings.capacity)) {}

  int64_t count(const Batch& batch) const override { return batch.sides() / 2; }

  // A token's weight depends on its whole pair's losses, so the head runs twice.
  void score(const HeadInput& head) override {
    const int64_t sides = head.micro.batch.sides();
    ops::Preference op{.beta = beta_,
                       .scale = static_cast<float>(1 / head.items),
                       .losses = head.token_losses({}),
                       .starts = head.inputs.selected_starts,
                       .totals = side_losses_.slice_rows(head.index, 1).slice_cols(0, sides)};
    if (head.learning) {
      op.reference = head.rows.resized(sides, head.rows.capacity).list(DType::kF32);
      op.weights = head.rows.list(DType::kF32);
      if (sides > 0) backend_.upload(Tensor::borrow(head.micro.reference), op.reference);
    }
    head.rows.run(op);
    if (head.learning) head.token_losses(op.weights);
  }

  Totals collect(std::span<const MicroBatch> micros) override {
    collected_ = backend_.to_host(side_losses_);
    double loss = 0, margins = 0, correct = 0;
    for (int64_t m = 0; m < std::ssize(micros); ++m) {
      const std::span<const float> own = reference_of(m), reference = micros[m].reference;
      for (size_t s = 0; s < reference.size(); s += 2) {
        const auto margin = ops::preference_margin<double>(beta_, own[s], own[s + 1], reference[s],
                                                           reference[s + 1]);
        loss += std::max(-margin, 0.0) + std::log1p(std::exp(-std::abs(margin)));
        margins += margin;
        correct += margin > 0 ? 1 : 0;
      }
    }
    return {.loss = loss, .metrics = {{"margin", margins}, {"accuracy", correct}}};
  }

  std::span<const float> reference_of(int64_t micro_batch) const override {
    return {collected_.row<float>(micro_batch), static_cast<size_t>(collected_.cols)};
  }

 private:
  Backend& backend_;
  float beta_;
  // fp32 [micro-batches, capacity]: each side's summed token losses, and a copy on the host.
  Tensor side_losses_, collected_;
};

}  // namespace

Objective dpo_objective() {
  return {.name = "dpo",
          .data = DataKind::kPairs,
          .default_rates = {.from_scratch = 6e-4, .fine_tuning = 1e-6, .lora = 2e-5},
          .needs_reference = true,
          .make_loss = [](Backend& backend, const LossSettings& settings) -> std::unique_ptr<Loss> {
            return std::make_unique<PreferenceLoss>(backend, settings);
          }};
}

}  // namespace weft
