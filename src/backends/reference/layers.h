#pragma once

#include <complex>
#include <numeric>

#include "backends/reference/values.h"

namespace weft::reference {

struct Moments {
  double mean, inverse_deviation;
};

inline double average(const Vector& x) {
  return std::accumulate(x.begin(), x.end(), 0.0) / static_cast<double>(x.size());
}

inline Moments moments_of(Vector x, ops::NormKind kind, double eps) {
  const double mean = kind == ops::NormKind::kLayer ? average(x) : 0;
  for (double& value : x) value = (value - mean) * (value - mean);
  return {mean, 1 / std::sqrt(average(x) + eps)};
}

inline Vector normalized(Vector x, Moments moments) {
  for (double& value : x) value = (value - moments.mean) * moments.inverse_deviation;
  return x;
}

// From the gradient of normalized(x) * weight to that of x; adds to the weight's.
inline Vector norm_gradient(const Vector& x, Moments moments, ops::NormKind kind,
                            const Vector& weight, Vector grad, Vector& grad_weight) {
  const Vector unit = normalized(x, moments);
  for (size_t i = 0; i < x.size(); ++i) {
    grad_weight[i] += grad[i] * unit[i];
    grad[i] *= weight[i];
  }
  const double shift = kind == ops::NormKind::kLayer ? average(grad) : 0;
  const double along = dot(grad, unit) / static_cast<double>(x.size());
  for (size_t i = 0; i < x.size(); ++i) {
    grad[i] = (grad[i] - shift - unit[i] * along) * moments.inverse_deviation;
  }
  return grad;
}

// The value and the slope.
inline std::pair<double, double> activate(ops::Nonlinearity kind, double x) {
  const double gate = ops::sigmoid(ops::gate_argument(kind, x));
  return {ops::activation_value(kind, x, gate), ops::activation_slope(kind, x, gate)};
}

inline Vector gains_of(const Tensor& weight, double offset) {
  Vector gains = get_row(weight, 0);
  for (double& gain : gains) gain += offset;
  return gains;
}

// One head of a token. `direction` is 1, or -1 to rotate back.
template <class RopeOp>
Vector rotated(Vector x, const RopeOp& op, int64_t token, double direction) {
  const Vector angles = get_row(op.angles, index_at(op.positions, 0, token));
  const int64_t pairs = op.angles.cols / 2;
  for (int64_t i = 0; i < pairs; ++i) {
    double& low = x[op.first_rotated + (op.adjacent_pairs ? 2 * i : i)];
    double& high = x[op.first_rotated + (op.adjacent_pairs ? 2 * i + 1 : pairs + i)];
    const std::complex<double> result =
        std::complex(low, high) * std::complex(angles[i], direction * angles[pairs + i]);
    low = result.real();
    high = result.imag();
  }
  return x;
}

inline void execute(const ops::Norm& op) {
  for (int64_t r = 0; r < op.in.rows; ++r) {
    for (int64_t c = 0; c < op.sum.cols; ++c) {
      put(op.sum, r, c, get(op.in, r, c) + get(op.addend, r, c));
    }
    const Vector x = get_row(op.sum ? op.sum : op.in, r);
    const Moments moments = moments_of(x, op.kind, op.eps);
    const Vector unit = normalized(x, moments);
    put_row(op.stats, r, {moments.mean, moments.inverse_deviation});
    for (int64_t c = 0; c < op.in.cols; ++c) {
      put(op.out, r, c,
          unit[c] * (op.weight_offset + get(op.weight, 0, c)) + (op.bias ? get(op.bias, 0, c) : 0));
    }
  }
}

inline void execute(const ops::NormBackward& op) {
  Vector grad_weight(op.in.cols);
  Vector grad_bias(op.in.cols);
  Vector grad_in_sum(op.in.cols);
  for (int64_t r = 0; r < op.in.rows; ++r) {
    const Vector grad_out = get_row(op.grad_out, r);
    Vector grad =
        norm_gradient(get_row(op.in, r), {get(op.stats, r, 0), get(op.stats, r, 1)}, op.kind,
                      gains_of(op.weight, op.weight_offset), grad_out, grad_weight);
    for (int64_t c = 0; c < op.in.cols; ++c) {
      if (op.grad_residual) grad[c] += get(op.grad_residual, r, c);
      grad_bias[c] += grad_out[c];
      grad_in_sum[c] += grad[c];
    }
    put_row(op.grad_in, r, grad);
  }
  add_to(op.grad_weight, grad_weight);
  add_to(op.grad_bias, grad_bias);
  add_to(op.grad_in_sum, grad_in_sum);
}

inline void execute(const ops::Activation& op) {
  for (int64_t r = 0; r < op.out.rows; ++r) {
    for (int64_t c = 0; c < op.out.cols; ++c) {
      double value = activate(op.kind, get(op.in, r, c)).first;
      if (op.gated())
        value = ops::away_from_zero(value) * ops::up_value(op.kind, get(op.in, r, op.out.cols + c));
      put(op.out, r, c, value);
    }
  }
}

inline void execute(const ops::ActivationBackward& op) {
  const int64_t width = op.grad_out.cols;
  Vector grad_in_sum(op.in.cols);
  for (int64_t r = 0; r < op.in.rows; ++r) {
    Vector grad_in(op.in.cols);
    double dot = 0;
    for (int64_t c = 0; c < width; ++c) {
      auto [value, slope] = activate(op.kind, get(op.in, r, c));
      const double grad = get(op.grad_out, r, c);
      if (op.gated()) {
        value = ops::away_from_zero(value);
        const double up = get(op.in, r, width + c) / (op.has_result() ? value : 1);
        grad_in[width + c] = grad * value * ops::up_slope(op.kind, up);
        value *= ops::up_value(op.kind, up);
        slope *= ops::up_value(op.kind, up);
      }
      grad_in[c] = grad * slope;
      dot += grad * value;
      if (op.out) put(op.out, r, c, value);
    }
    if (op.dots) put(op.dots, r, 0, dot, true);
    put_row(op.grad_in, r, grad_in);
    for (int64_t c = 0; c < op.in.cols; ++c) grad_in_sum[c] += grad_in[c];
  }
  add_to(op.grad_in_sum, grad_in_sum);
}

inline void execute(const ops::Rope& op) {
  const int64_t dim = op.heads.dim;
  for (int64_t r = 0; r < op.in.rows; ++r) {
    for (int64_t h = 0; h < op.heads.query_heads + op.heads.kv_heads; ++h) {
      Vector x = get_row(op.in, r, h * dim, dim);
      if (op.q_weight) {
        const Tensor& weight = h < op.heads.query_heads ? op.q_weight : op.k_weight;
        x = normalized(x, moments_of(x, ops::NormKind::kRms, op.eps));
        for (int64_t i = 0; i < dim; ++i) x[i] *= op.weight_offset + get(weight, 0, i);
      }
      put_row(op.out, r, rotated(x, op, r, 1), h * dim);
    }
  }
}

inline void execute(const ops::RopeBackward& op) {
  const int64_t dim = op.heads.dim;
  Vector grad_q_weight(dim);
  Vector grad_k_weight(dim);
  for (int64_t r = 0; r < op.grad.rows; ++r) {
    for (int64_t h = 0; h < op.heads.query_heads + op.heads.kv_heads; ++h) {
      Vector grad = rotated(get_row(op.grad, r, h * dim, dim), op, r, -1);
      if (op.q_weight) {
        const bool query = h < op.heads.query_heads;
        const Vector x = get_row(op.in, r, h * dim, dim);
        grad = norm_gradient(x, moments_of(x, ops::NormKind::kRms, op.eps), ops::NormKind::kRms,
                             gains_of(query ? op.q_weight : op.k_weight, op.weight_offset), grad,
                             query ? grad_q_weight : grad_k_weight);
      }
      put_row(op.grad, r, grad, h * dim);
    }
  }
  add_to(op.grad_q_weight, grad_q_weight);
  add_to(op.grad_k_weight, grad_k_weight);
}

}  // namespace weft::reference
