#pragma once

#include "train/objective.h"

namespace weft {

// The mean of the supervised tokens' losses. It keeps them on the device until the step is over.
class NextTokenLoss : public Loss {
 public:
  explicit NextTokenLoss(const LossSetup& setup);

  int64_t count(const Batch& batch) const override { return batch.supervised(); }
  void score(const HeadInput& head) override { score_by(head, {}); }
  Totals collect() override;

 protected:
  void score_by(const HeadInput& head, const Criterion& criterion);

 private:
  Backend& backend_;
  Tensor sums_;  // fp32 [1, micro-batches]
};

}  // namespace weft
