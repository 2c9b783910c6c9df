#pragma once

#include "backends/reference/values.h"
#include "core/parallel.h"

namespace weft::reference {

// One value head of one token. A state is [key_dim, value_dim], row after row.
struct RecurrentToken {
  RecurrentToken(const ops::Recurrence& in, int64_t t, int64_t head)
      : delta_rule(in.heads.delta_rule),
        first_key(head / in.heads.group() * in.heads.key_dim),
        first_value(head * in.heads.value_dim),
        q(get_row(in.q, t, first_key, in.heads.key_dim)),
        k(get_row(in.k, t, first_key, in.heads.key_dim)),
        v(get_row(in.v, t, first_value, in.heads.value_dim)),
        decay(std::exp(get(in.log_decay, t, head))),
        beta(get(in.beta, t, head)) {
    if (!delta_rule) return;
    q_length = 1 / std::sqrt(static_cast<double>(q.size()));
    q_scale = q_length / std::sqrt(dot(q, q) + ops::RecurrentHeads::kNormEps);
    k_scale = 1 / std::sqrt(dot(k, k) + ops::RecurrentHeads::kNormEps);
    for (double& value : q) value *= q_scale;
    for (double& value : k) value *= k_scale;
  }

  // visit(row, column, index in a state)
  template <class Visit>
  void each(const Visit& visit) const {
    const size_t rows = k.size(), cols = v.size();
    for (size_t i = 0; i < rows; ++i) {
      for (size_t c = 0; c < cols; ++c) visit(i, c, i * cols + c);
    }
  }
  // What is written, given the state before this token.
  Vector written(const Vector& state) const {
    Vector y = v;
    if (delta_rule) each([&](size_t i, size_t c, size_t at) { y[c] -= decay * state[at] * k[i]; });
    return y;
  }
  // Updates the state, and returns the output.
  Vector step(Vector& state) const {
    const Vector y = written(state);
    Vector out(v.size());
    each([&](size_t i, size_t c, size_t at) {
      state[at] = decay * state[at] + beta * k[i] * y[c];
      out[c] += state[at] * q[i];
    });
    return out;
  }
  // From the gradient of the scaled x, which has this length, adds that of the given one to `sums`.
  void add_unscaled(const Vector& x, const Vector& grad, double scale, double length,
                    Vector& sums) const {
    const double along = delta_rule ? dot(x, grad) / (length * length) : 0;
    for (size_t i = 0; i < x.size(); ++i) sums[first_key + i] += scale * (grad[i] - along * x[i]);
  }

  bool delta_rule;
  int64_t first_key, first_value;
  Vector q, k, v;  // q and k are scaled.
  double decay, beta;
  double q_length = 1, q_scale = 1, k_scale = 1;
};

// visit(head, first token, end). Threads share no key head.
template <class Visit>
void for_each_scan(const ops::Recurrence& in, const Visit& visit) {
  parallel_for(in.heads.value_heads, in.heads.group(), [&](int64_t begin, int64_t end) {
    for (int64_t h = begin; h < end; ++h) {
      for (int64_t s = 0; s < in.sequences.count(); ++s)
        visit(h, in.sequences.host[s], in.sequences.host[s + 1]);
    }
  });
}

inline void execute(const ops::LinearAttention& op) {
  const int64_t size = op.in.heads.key_dim * op.in.heads.value_dim;
  for_each_scan(op.in, [&](int64_t h, int64_t begin, int64_t end) {
    const int64_t slot = op.slots ? index_at(op.slots, 0, begin) : 0;
    Vector state = op.states && index_at(op.in.positions, 0, begin) > 0
                       ? get_row(op.states, slot, h * size, size)
                       : Vector(size);
    for (int64_t t = begin; t < end; ++t) {
      const RecurrentToken token(op.in, t, h);
      put_row(op.out, t, token.step(state), token.first_value);
    }
    if (op.states) put_row(op.states, slot, state, h * size);
  });
}

inline void execute(const ops::LinearAttentionBackward& op) {
  const ops::RecurrentHeads& heads = op.in.heads;
  std::vector<Vector> all_grad_q(op.in.q.rows, Vector(op.in.q.cols));
  std::vector<Vector> all_grad_k = all_grad_q;
  for_each_scan(op.in, [&](int64_t h, int64_t begin, int64_t end) {
    std::vector<Vector> states = {Vector(heads.key_dim * heads.value_dim)};
    Vector grad = states[0];
    for (int64_t t = begin; t < end; ++t)
      RecurrentToken(op.in, t, h).step(states.emplace_back(Vector(states.back())));
    for (int64_t t = end - 1; t >= begin; --t) {
      const RecurrentToken x(op.in, t, h);
      const Vector &before = states[t - begin], &after = states[t - begin + 1];
      const Vector y = x.written(before);
      const Vector grad_out = get_row(op.grad_out, t, x.first_value, heads.value_dim);
      Vector grad_q(heads.key_dim), grad_k(heads.key_dim), grad_y(heads.value_dim);
      double grad_beta = 0, grad_log_decay = 0;
      x.each([&](size_t i, size_t c, size_t at) {
        grad_q[i] += after[at] * grad_out[c];
        grad[at] += x.q[i] * grad_out[c];
        grad_k[i] += grad[at] * x.beta * y[c];
        grad_y[c] += grad[at] * x.beta * x.k[i];
        grad_beta += grad[at] * x.k[i] * y[c];
      });
      x.each([&](size_t i, size_t c, size_t at) {
        if (x.delta_rule) {
          grad_k[i] -= grad_y[c] * x.decay * before[at];
          grad[at] -= grad_y[c] * x.k[i];
        }
        grad[at] *= x.decay;
        grad_log_decay += grad[at] * before[at];
      });
      x.add_unscaled(x.q, grad_q, x.q_scale, x.q_length, all_grad_q[t]);
      x.add_unscaled(x.k, grad_k, x.k_scale, 1, all_grad_k[t]);
      put_row(op.grad_v, t, grad_y, x.first_value);
      put(op.grad_beta, t, h, grad_beta);
      put(op.grad_log_decay, t, h, grad_log_decay);
    }
  });
  for (int64_t t = 0; t < op.in.q.rows; ++t) {
    put_row(op.grad_q, t, all_grad_q[t]);
    put_row(op.grad_k, t, all_grad_k[t]);
  }
}

}  // namespace weft::reference
