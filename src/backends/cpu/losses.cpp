#include <algorithm>

#include "backends/cpu/overrides.h"

namespace weft::cpu {
namespace {

// The lowest logit that top-k and top-p keep. Only as much is sorted as top-p needs.
float lowest_kept(Floats logits, const ops::Draw& sampling) {
  if (sampling.top_k > 0 && sampling.top_k < std::ssize(logits)) {
    std::ranges::nth_element(logits, logits.begin() + sampling.top_k - 1, std::greater());
    std::erase_if(logits, [least = logits[sampling.top_k - 1]](float x) { return x < least; });
  }
  if (sampling.top_p >= 1) return std::ranges::min(logits);
  std::ranges::make_heap(logits);
  const auto weight = [&, peak = logits[0]](float x) {
    return std::exp((x - peak) / sampling.temperature);
  };
  double wanted = 0;
  for (const float logit : logits) wanted += sampling.top_p * weight(logit);
  for (; logits.size() > 1; logits.pop_back()) {
    wanted -= weight(logits[0]);
    if (wanted <= 0) break;
    std::ranges::pop_heap(logits);
  }
  return logits[0];
}

}  // namespace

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

void execute(const ops::Sample& op) {
  parallel_for(op.logits.rows, 1, [&](int64_t r, int64_t) {
    const ops::Draw& draw = ops::records_in<ops::Draw>(op.draws)[r];
    Floats scores(op.logits.row<float>(r), op.logits.row<float>(r) + op.vocab);
    for (float& score : scores) score = std::isnan(score) ? -HUGE_VALF : score;
    const float peak = std::ranges::max(scores);
    if (draw.given >= 0 || !std::isfinite(peak)) {
      op.tokens.data<int32_t>()[r] = static_cast<int32_t>(draw.given);
      return;
    }
    if (draw.temperature > 0) {
      const float lowest =
          std::max(lowest_kept(scores, draw), peak + draw.temperature * std::log(draw.min_p));
      for (int64_t id = 0; id < op.vocab; ++id) {
        scores[id] = scores[id] < lowest
                         ? -HUGE_VALF
                         : scores[id] / draw.temperature + ops::gumbel_noise(draw.key, id);
      }
    }
    op.tokens.data<int32_t>()[r] =
        static_cast<int32_t>(std::ranges::max_element(scores) - scores.begin());
  });
}

}  // namespace weft::cpu
