#pragma once

#include <functional>

#include "backends/reference/values.h"
#include "core/parallel.h"

namespace weft::reference {

// One query head of one token, and the rows [first, last] of k and v that it sees.
struct Query {
  const ops::Heads& heads;
  int64_t token, head, first, last;

  int64_t key_column() const { return head / heads.group() * heads.dim; }
  Vector own(const Tensor& rows) const { return get_row(rows, token, head * heads.dim, heads.dim); }
  Vector seen(const Tensor& rows, int64_t j) const {
    return get_row(rows, j, key_column(), heads.dim);
  }

  Vector probabilities(const Tensor& q, const Tensor& k) const {
    const Vector query = own(q);
    Vector scores;
    for (int64_t j = first; j <= last; ++j) scores.push_back(heads.scale * dot(query, seen(k, j)));
    softmax(scores);
    return scores;
  }

  void attend(const Tensor& q, const Tensor& k, const Tensor& v, const Tensor& out) const {
    const Vector weights = probabilities(q, k);
    Vector result(heads.dim);
    for (int64_t j = first; j <= last; ++j) {
      const Vector value = seen(v, j);
      for (int64_t i = 0; i < heads.dim; ++i) result[i] += weights[j - first] * value[i];
    }
    put_row(out, token, result, head * heads.dim);
  }
};

// Threads share no key head.
inline void for_each_query(const ops::Heads& heads, std::span<const int32_t> starts,
                           const std::function<void(const Query&)>& visit) {
  parallel_for(heads.query_heads, heads.group(), [&](int64_t begin, int64_t end) {
    for (size_t s = 0; s + 1 < starts.size(); ++s) {
      for (int64_t t = starts[s]; t < starts[s + 1]; ++t) {
        const int64_t first = starts[s] + ops::first_visible(t - starts[s], heads.window);
        for (int64_t h = begin; h < end; ++h) visit({heads, t, h, first, t});
      }
    }
  });
}

inline void execute(const ops::Attention& op) {
  for_each_query(op.heads, op.sequences.host,
                 [&](const Query& query) { query.attend(op.q, op.k, op.v, op.out); });
}

inline void execute(const ops::AttentionBackward& op) {
  const int64_t dim = op.heads.dim;
  std::vector<Vector> grad_k(op.k.rows, Vector(op.k.cols));
  std::vector<Vector> grad_v = grad_k;
  for_each_query(op.heads, op.sequences.host, [&](const Query& query) {
    const Vector q = query.own(op.q);
    const Vector grad_out = query.own(op.grad_out);
    const Vector weights = query.probabilities(op.q, op.k);
    Vector grad_weights;
    for (int64_t j = query.first; j <= query.last; ++j) {
      grad_weights.push_back(dot(grad_out, query.seen(op.v, j)));
    }
    const double expected = dot(weights, grad_weights);
    Vector grad_q(dim);
    for (int64_t j = query.first; j <= query.last; ++j) {
      const double weight = weights[j - query.first];
      const double grad_score =
          op.heads.scale * weight * (grad_weights[j - query.first] - expected);
      const Vector key = query.seen(op.k, j);
      for (int64_t i = 0; i < dim; ++i) {
        grad_q[i] += grad_score * key[i];
        grad_k[j][query.key_column() + i] += grad_score * q[i];
        grad_v[j][query.key_column() + i] += weight * grad_out[i];
      }
    }
    put_row(op.grad_q, query.token, grad_q, query.head * dim);
  });
  for (int64_t t = 0; t < op.k.rows; ++t) {
    put_row(op.grad_k, t, grad_k[t]);
    put_row(op.grad_v, t, grad_v[t]);
  }
}

inline void execute(const ops::CachedAttention& op) {
  const Tensor keys = op.cache.slice_cols(0, op.k.cols);
  const Tensor values = op.cache.slice_cols(op.k.cols, op.k.cols);
  const auto slot_start = [&](int64_t t) { return index_at(op.slots, 0, t) * op.capacity; };
  for (int64_t t = 0; t < op.q.rows; ++t) {
    put_row(keys, slot_start(t) + index_at(op.positions, 0, t), get_row(op.k, t));
    put_row(values, slot_start(t) + index_at(op.positions, 0, t), get_row(op.v, t));
  }
  for (int64_t t = 0; t < op.q.rows; ++t) {
    const int64_t position = index_at(op.positions, 0, t);
    const int64_t first = slot_start(t) + ops::first_visible(position, op.heads.window);
    for (int64_t h = 0; h < op.heads.query_heads; ++h) {
      Query{op.heads, t, h, first, slot_start(t) + position}.attend(op.q, keys, values, op.out);
    }
  }
}

}  // namespace weft::reference
