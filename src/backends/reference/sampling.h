#pragma once

#include <algorithm>
#include <numeric>

#include "backends/reference/values.h"

namespace weft::reference {

// The lowest logit that the cuts keep.
inline double lowest_kept(Vector logits, const ops::Draw& draw) {
  std::ranges::sort(logits, std::greater());
  if (draw.top_k > 0 && draw.top_k < std::ssize(logits))
    std::erase_if(logits, [least = logits[draw.top_k - 1]](double x) { return x < least; });
  Vector probabilities = logits;
  for (double& value : probabilities) value /= draw.temperature;
  softmax(probabilities);
  double mass = 0;
  for (size_t i = 0; i + 1 < logits.size(); ++i) {
    mass += probabilities[i];
    if ((draw.top_p < 1 && mass >= draw.top_p) ||
        probabilities[i + 1] < draw.min_p * probabilities[0])
      return logits[i];
  }
  return logits.back();
}

inline int64_t drawn_token(Vector scores, const ops::Draw& draw) {
  for (double& score : scores) score = std::isnan(score) ? -HUGE_VAL : score;
  if (draw.given >= 0 || !std::isfinite(std::ranges::max(scores))) return draw.given;
  if (draw.temperature > 0) {
    const double lowest = lowest_kept(scores, draw);
    for (int64_t id = 0; id < std::ssize(scores); ++id) {
      const double noisy = scores[id] / draw.temperature + ops::gumbel_noise(draw.key, id);
      scores[id] = scores[id] >= lowest ? noisy : -HUGE_VAL;
    }
  }
  return std::ranges::max_element(scores) - scores.begin();
}

inline void execute(const ops::Sample& op) {
  for (int64_t r = 0; r < op.logits.rows; ++r) {
    index_at(op.tokens, 0, r) = static_cast<int32_t>(
        drawn_token(get_row(op.logits, r, 0, op.vocab), ops::records_in<ops::Draw>(op.draws)[r]));
  }
}

inline void execute(const ops::LogProbabilities& op) {
  for (int64_t r = 0; r < op.logits.rows; ++r) {
    const double temperature = get(op.temperatures, 0, r);
    const int32_t token = index_at(op.tokens, 0, r);
    Vector values(op.values.cols);
    std::vector<int32_t> ids(op.vocab);
    if (temperature != 0 && token >= 0) {
      Vector scaled = get_row(op.logits, r, 0, op.vocab);
      for (double& logit : scaled) logit /= temperature;
      Vector probabilities = scaled;
      const double log_total = softmax(probabilities);
      std::iota(ids.begin(), ids.end(), 0);
      std::ranges::stable_sort(ids, std::greater(), [&](int32_t id) { return scaled[id]; });
      for (size_t i = 0; i < values.size(); ++i)
        values[i] = scaled[i == 0 ? token : ids[i - 1]] - log_total;
    }
    put_row(op.values, r, values);
    for (int64_t i = 0; i < op.likeliest.cols; ++i) index_at(op.likeliest, r, i) = ids[i];
  }
}

}  // namespace weft::reference
