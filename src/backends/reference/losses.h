#pragma once

#include <algorithm>
#include <functional>

#include "backends/reference/rows.h"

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

// The factors are the weights, so that a caller who forgets them gets wrong gradients here too.
inline void execute(const ops::LogitLoss& op) {
  ops::CrossEntropy unweighted = op.loss;
  if (op.loss.weights) {
    execute(ops::Copy{op.loss.weights.reshape(op.factors.rows, 1), op.factors});
    unweighted.weights = Tensor::on_host(DType::kF32, 1, op.factors.rows);
    execute(ops::Fill{unweighted.weights, 1});
  }
  multiply(op.matmul());
  execute(unweighted);
}

inline void execute(const ops::Divergence& op) {
  const double beta = op.beta;
  for (int64_t r = 0; r < op.logits.rows; ++r) {
    Vector p = capped_logits(get_row(op.logits, r, 0, op.vocab), op.cap);
    Vector q = get_row(op.teacher, r, 0, op.vocab);
    softmax(p);
    softmax(q);
    Vector grad(op.logits.cols);  // At first by the probabilities, and times them.
    double loss = 0, total = 0;
    for (int64_t id = 0; id < op.vocab; ++id) {
      const double mixture = beta == 0 ? p[id] : (1 - beta) * p[id] + beta * q[id];
      const double own = (beta == 1 ? 1 : 1 - beta) * p[id] * std::log(p[id] / mixture);
      loss += own + (beta == 0 ? 1 : beta) * q[id] * std::log(q[id] / mixture);
      total += grad[id] = beta == 0 ? -q[id] : own;
    }
    put(op.losses, 0, r, loss);
    if (!op.weights) continue;
    for (int64_t id = 0; id < op.vocab; ++id) {
      grad[id] = (grad[id] - p[id] * total) * get(op.weights, 0, r);
      if (op.cap > 0) grad[id] /= std::pow(std::cosh(get(op.logits, r, id) / op.cap), 2);
    }
    put_row(op.logits, r, grad);
  }
}

}  // namespace weft::reference
