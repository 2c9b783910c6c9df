#include "train/next_token_loss.h"

namespace weft {
namespace {

class NextTokenLoss : public Loss {
 public:
  NextTokenLoss(Backend& backend, int64_t micro_batches)
      : backend_(backend), sums_(backend.zeros(DType::kF32, 1, micro_batches)) {}

  int64_t count(const Batch& batch) const override { return batch.supervised(); }

  void score(const HeadInput& head) override {
    Tensor weights;
    if (head.learning) {
      weights = head.rows.list(DType::kF32);
      head.rows.run(ops::Fill{weights, static_cast<float>(1 / head.items)});
    }
    head.rows.run(ops::Sum{head.token_losses(weights), sums_.slice_cols(head.index, 1)});
  }

  Totals collect(std::span<const MicroBatch> /*micros*/) override {
    Totals totals;
    for (const float sum : to_floats(backend_.to_host(sums_))) totals.loss += sum;
    backend_.run(ops::Fill{sums_});
    return totals;
  }

 private:
  Backend& backend_;
  Tensor sums_;  // fp32 [1, micro-batches]
};

}  // namespace

std::unique_ptr<Loss> make_next_token_loss(Backend& backend, const LossSettings& settings) {
  return std::make_unique<NextTokenLoss>(backend, settings.micro_batches);
}

}  // namespace weft
