#pragma once

#include <functional>

#include "backends/reference/values.h"
#include "core/parallel.h"

namespace weft::reference {

// One query head of one token, and the rows [first, last] of k and v that it sees.
struct Query {
  const ops::Heads& heads;
  int64_t token, head, first, last;

  // These take q, k or v, or a tensor like one of them, whose width gives that of a head.
  int64_t own_column(const Tensor& rows) const { return head * (rows.cols / heads.query_heads); }
  int64_t seen_column(const Tensor& rows) const {
    return head / heads.group() * (rows.cols / heads.kv_heads);
  }
  Vector own(const Tensor& rows) const {
    return get_row(rows, token, own_column(rows), rows.cols / heads.query_heads);
  }
  Vector seen(const Tensor& rows, int64_t j) const {
    return get_row(rows, j, seen_column(rows), rows.cols / heads.kv_heads);
  }

  // One for each key, and then the sink's.
  Vector scores(const Tensor& q, const Tensor& k, const Tensor& sinks) const {
    const Vector query = own(q);
    Vector result;
    for (int64_t j = first; j <= last; ++j) result.push_back(heads.score(dot(query, seen(k, j))));
    result.push_back(sinks ? get(sinks, 0, head) : -HUGE_VAL);
    return result;
  }

  template <class Op>
  void attend(const Op& op, const Tensor& k, const Tensor& v) const {
    Vector weights = scores(op.q, k, op.sinks);
    softmax(weights);
    Vector result(heads.v_dim());
    for (int64_t j = first; j <= last; ++j) {
      const Vector value = seen(v, j);
      for (size_t i = 0; i < value.size(); ++i) result[i] += weights[j - first] * value[i];
    }
    put_row(op.out, token, result, own_column(op.out));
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
                 [&](const Query& query) { query.attend(op, op.k, op.v); });
}

inline void execute(const ops::AttentionBackward& op) {
  std::vector<Vector> grad_k(op.k.rows, Vector(op.k.cols));
  std::vector<Vector> grad_v(op.v.rows, Vector(op.v.cols));
  Vector grad_sinks(op.heads.query_heads);
  for_each_query(op.heads, op.sequences.host, [&](const Query& query) {
    const Vector q = query.own(op.q);
    const Vector grad_out = query.own(op.grad_out);
    const Vector scores = query.scores(op.q, op.k, op.sinks);
    Vector weights = scores;
    softmax(weights);
    Vector grad_weights;
    for (int64_t j = query.first; j <= query.last; ++j) {
      grad_weights.push_back(dot(grad_out, query.seen(op.v, j)));
    }
    grad_weights.push_back(0);  // The sink has no value.
    const double expected = dot(weights, grad_weights);
    grad_sinks[query.head] -= weights.back() * expected;
    Vector grad_q(q.size());
    const int64_t key_column = query.seen_column(op.k), value_column = query.seen_column(op.v);
    for (int64_t j = query.first; j <= query.last; ++j) {
      const int64_t n = j - query.first;
      const double grad_dot = op.heads.slope(scores[n]) * weights[n] * (grad_weights[n] - expected);
      const Vector key = query.seen(op.k, j);
      for (size_t i = 0; i < q.size(); ++i) {
        grad_q[i] += grad_dot * key[i];
        grad_k[j][key_column + i] += grad_dot * q[i];
      }
      for (size_t i = 0; i < grad_out.size(); ++i)
        grad_v[j][value_column + i] += weights[n] * grad_out[i];
    }
    put_row(op.grad_q, query.token, grad_q, query.own_column(op.q));
  });
  add_to(op.grad_sinks, grad_sinks);
  for (int64_t t = 0; t < op.k.rows; ++t) {
    put_row(op.grad_k, t, grad_k[t]);
    put_row(op.grad_v, t, grad_v[t]);
  }
}

inline void execute(const ops::PagedAttention& op) {
  const auto* table = op.table.data<int32_t>();
  const int64_t width = op.k.cols;
  for (int64_t s = 0; s < op.sequences.count(); ++s) {
    const int64_t begin = op.sequences.host[s], end = op.sequences.host[s + 1];
    const auto position = [&](int64_t t) { return index_at(op.positions, 0, t); };
    for (int64_t t = begin; t < end; ++t) {
      put_row(op.cache, ops::cache_row(table, s, position(t)), get_row(op.k, t));
      put_row(op.cache, ops::cache_row(table, s, position(t)), get_row(op.v, t), width);
    }
    const Tensor seen = Tensor::on_host(op.cache.dtype, position(end - 1) + 1, op.cache.cols);
    for (int64_t p = ops::first_visible(position(begin), op.heads.window); p < seen.rows; ++p)
      put_row(seen, p, get_row(op.cache, ops::cache_row(table, s, p)));
    for (int64_t t = begin; t < end; ++t) {
      for (int64_t h = 0; h < op.heads.query_heads; ++h) {
        Query{op.heads, t, h, ops::first_visible(position(t), op.heads.window), position(t)}.attend(
            op, seen.slice_cols(0, width), seen.slice_cols(width, op.v.cols));
      }
    }
  }
}

}  // namespace weft::reference
