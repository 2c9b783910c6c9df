#pragma once

#include <algorithm>
#include <functional>

#include "backends/reference/values.h"

namespace weft::reference {

inline Vector capped_logits(Vector logits, double cap) {
  for (double& logit : logits) logit = cap > 0 ? cap * std::tanh(logit / cap) : logit;
  return logits;
}

inline void execute(const ops::ShardLoss& op) {
  for (int64_t r = 0; r < op.logits.rows; ++r) {
    const int32_t target = index_at(op.targets, 0, r);
    Vector logits = capped_logits(get_row(op.logits, r, 0, op.vocab), op.cap);
    const double target_logit = target >= 0 ? logits[target] : 0;
    put_row(op.stats, r, {softmax(logits), target_logit});
  }
}

inline void execute(const ops::CrossEntropy& op) {
  for (int64_t r = 0; r < op.logits.rows; ++r) {
    const int32_t target = index_at(op.targets, 0, r);
    Vector grad = capped_logits(get_row(op.logits, r, 0, op.vocab), op.cap);
    Vector log_terms = op.shards ? Vector() : grad;
    double target_logit = op.shards ? 0 : grad[target];
    for (int64_t shard = r; shard < op.shards.rows; shard += op.logits.rows) {
      log_terms.push_back(get(op.shards, shard, 0));
      target_logit += get(op.shards, shard, 1);
    }
    const double logsumexp = softmax(log_terms);
    put(op.losses, 0, r, logsumexp - target_logit);
    if (!op.weights) continue;
    for (int64_t id = 0; id < op.vocab; ++id) {
      grad[id] = (std::exp(grad[id] - logsumexp) - (id == target ? 1 : 0)) * get(op.weights, 0, r);
      if (op.cap > 0) grad[id] /= std::pow(std::cosh(get(op.logits, r, id) / op.cap), 2);
    }
    grad.resize(op.logits.cols);
    put_row(op.logits, r, grad);
  }
}

inline void execute(const ops::Preference& op) {
  const auto start = [&](int64_t s) { return index_at(op.starts, 0, s); };
  for (int64_t s = 0; s < op.totals.cols; ++s) {
    double total = 0;
    for (int64_t t = start(s); t < start(s + 1); ++t) total += get(op.losses, 0, t);
    put(op.totals, 0, s, total);
  }
  for (int64_t s = 0; s < op.reference.cols; s += 2) {
    const double margin =
        ops::preference_margin<double>(op.beta, get(op.totals, 0, s), get(op.totals, 0, s + 1),
                                       get(op.reference, 0, s), get(op.reference, 0, s + 1));
    const double weight = op.scale * op.beta * ops::sigmoid(-margin);
    for (int64_t t = start(s); t < start(s + 2); ++t) {
      put(op.weights, 0, t, t < start(s + 1) ? weight : -weight);
    }
  }
}

inline void execute(const ops::AdamW& op) {
  for (int64_t i = 0; i < op.master.cols; ++i) {
    double weight = get(op.master, 0, i);
    double mean = get(op.mean, 0, i);
    double variance = get(op.variance, 0, i);
    op.rule.apply(get(op.grad, 0, i), weight, mean, variance);
    put(op.master, 0, i, weight);
    put(op.mean, 0, i, mean);
    put(op.variance, 0, i, variance);
    put(op.grad, 0, i, 0);
    if (op.compute_weights) put(op.compute_weights, 0, i, weight);
  }
}

}  // namespace weft::reference
