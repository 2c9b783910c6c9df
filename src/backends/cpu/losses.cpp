#include <algorithm>

#include "backends/cpu/overrides.h"

namespace weft::cpu {

void execute(const ops::CrossEntropy& op) {
  const Vectors& v = vectors();
  parallel_rows(op.logits, [&](int64_t begin, int64_t end) {
    RowBuffer rows(op.logits);
    Floats unwanted(op.weights ? 0 : op.vocab);
    Floats cap_slopes(op.cap > 0 ? op.vocab : 0);
    for (int64_t r = begin; r < end; ++r) {
      float* logits = rows.load(r);
      float* grad = op.weights ? logits : unwanted.data();
      if (op.cap > 0) {
        v.soft_cap(op.cap, logits, grad, cap_slopes.data(), op.vocab);
        logits = grad;
      }
      const int32_t target = op.targets.data<int32_t>()[r];
      const auto [shift, target_logit] =
          op.shards ? ops::join_shards(op.shards.data<float>(), op.shards.rows, op.logits.rows, r)
                    : ops::LossTerms{v.largest(logits, op.vocab), logits[target]};
      const float own_total = v.exponentials(logits, shift, grad, op.vocab);
      const float total = op.shards ? 1 : own_total;
      op.losses.data<float>()[r] = shift - target_logit + std::log(total);
      if (!op.weights) continue;
      const float weight = op.weights.data<float>()[r];
      v.affine(grad, weight / total, 0, grad, op.vocab);
      if (target >= 0) grad[target] -= weight;
      v.multiply(grad, cap_slopes.data(), grad, std::ssize(cap_slopes));
      std::fill(grad + op.vocab, grad + op.logits.cols, 0.0F);
      rows.store(r);
    }
  });
}

}  // namespace weft::cpu
