#include "train/next_token_loss.h"

namespace weft {

NextTokenLoss::NextTokenLoss(const LossSetup& setup)
    : backend_(setup.model.weights.backend()),
      sums_(backend_.zeros(DType::kF32, 1, setup.micro_batches)) {}

void NextTokenLoss::score_by(const HeadInput& head, const Criterion& criterion) {
  Tensor weights;
  if (head.learning) {
    weights = head.rows.list(DType::kF32);
    head.rows.run(ops::Fill{weights, static_cast<float>(1 / head.items)});
  }
  head.rows.run(ops::Sum{head.token_losses(weights, criterion), sums_.slice_cols(head.index, 1)});
}

Totals NextTokenLoss::collect() {
  Totals totals;
  for (const float sum : to_floats(backend_.to_host(sums_))) totals.loss += sum;
  backend_.run(ops::Fill{sums_});
  return totals;
}

}  // namespace weft
