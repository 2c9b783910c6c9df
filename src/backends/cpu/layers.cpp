#include <algorithm>

#include "backends/cpu/overrides.h"

namespace weft::cpu {
namespace {

struct Moments {
  float mean, inverse_deviation;
};

// unit = x normalized. They may be the same.
Moments normalize(ops::NormKind kind, float eps, const float* x, float* unit, int64_t n) {
  const Vectors& v = vectors();
  const float mean = kind == ops::NormKind::kLayer ? v.sum(x, n) / n : 0;
  v.affine(x, 1, -mean, unit, n);
  const float inverse_deviation = 1 / std::sqrt(v.dot(unit, unit, n) / n + eps);
  v.affine(unit, inverse_deviation, 0, unit, n);
  return {mean, inverse_deviation};
}

// Turns `grad`, of unit * weight, into the gradient of what was normalized, and adds to the
// weight's.
void norm_gradient(ops::NormKind kind, const float* unit, float inverse_deviation,
                   const Floats& weight, float* grad, Floats& grad_weight) {
  const Vectors& v = vectors();
  const int64_t n = std::ssize(weight);
  v.add_product(grad, unit, grad_weight.data(), std::ssize(grad_weight));
  v.multiply(grad, weight.data(), grad, n);
  const float shift = kind == ops::NormKind::kLayer ? v.sum(grad, n) / n : 0;
  v.add_scaled(unit, -v.dot(grad, unit, n) / n, grad, n);
  v.affine(grad, inverse_deviation, -shift * inverse_deviation, grad, n);
}

Floats gains_of(const Tensor& weight, float offset) {
  Floats gains = floats_of(weight);
  for (float& gain : gains) gain += offset;
  return gains;
}

void add_to(Floats& sums, const float* values) {
  vectors().add_scaled(values, 1, sums.data(), std::ssize(sums));
}

// `direction` is 1, or -1 to turn back.
void rotate(float* x, const float* angles, int64_t dim, float direction) {
  const int64_t half = dim / 2;
#pragma omp simd
  for (int64_t i = 0; i < half; ++i) {
    const float low = x[i];
    const float high = x[half + i];
    const float sin = direction * angles[half + i];
    x[i] = low * angles[i] - high * sin;
    x[half + i] = high * angles[i] + low * sin;
  }
}

}  // namespace

void execute(const ops::Norm& op) {
  const Vectors& v = vectors();
  const int64_t n = op.in.cols;
  const Floats weight = gains_of(op.weight, op.weight_offset);
  const Floats bias = floats_of(op.bias);
  parallel_rows(op.in, [&](int64_t begin, int64_t end) {
    RowBuffer in(op.in);
    RowBuffer addend(op.addend);
    RowBuffer sum(op.sum);
    RowBuffer out(op.out);
    for (int64_t r = begin; r < end; ++r) {
      float* y = out.blank(r);
      if (op.sum) {
        std::copy_n(in.load(r), n, y);
        v.add_scaled(addend.load(r), 1, y, n);
        sum.store(r, y);
      }
      const Moments moments = normalize(op.kind, op.eps, (op.sum ? sum : in).load(r), y, n);
      op.stats.row<float>(r)[0] = moments.mean;
      op.stats.row<float>(r)[1] = moments.inverse_deviation;
      v.multiply(y, weight.data(), y, n);
      v.add_scaled(bias.data(), 1, y, std::ssize(bias));
      out.store(r);
    }
  });
}

void execute(const ops::NormBackward& op) {
  const Vectors& v = vectors();
  const int64_t n = op.in.cols;
  const Floats weight = gains_of(op.weight, op.weight_offset);
  const std::vector<Tensor> totals = {op.grad_weight, op.grad_bias, op.grad_in_sum};
  parallel_rows_summing(op.in, totals, [&](int64_t begin, int64_t end, auto& sums) {
    RowBuffer in(op.in);
    RowBuffer grad_out(op.grad_out);
    RowBuffer grad_residual(op.grad_residual);
    RowBuffer grad_in(op.grad_in);
    Floats unit(n);
    Floats grad(n);
    for (int64_t r = begin; r < end; ++r) {
      const float* stats = op.stats.row<float>(r);
      v.affine(in.load(r), 1, -stats[0], unit.data(), n);
      v.affine(unit.data(), stats[1], 0, unit.data(), n);
      std::copy_n(grad_out.load(r), n, grad.data());
      add_to(sums[1], grad.data());
      norm_gradient(op.kind, unit.data(), stats[1], weight, grad.data(), sums[0]);
      if (op.grad_residual) add_to(grad, grad_residual.load(r));
      add_to(sums[2], grad.data());
      grad_in.store(r, grad.data());
    }
  });
}

void execute(const ops::Activation& op) {
  const Vectors& v = vectors();
  const int64_t n = op.out.cols;
  parallel_rows(op.out, [&](int64_t begin, int64_t end) {
    RowBuffer in(op.in);
    RowBuffer out(op.out);
    Floats up(op.in.cols - n);
    for (int64_t r = begin; r < end; ++r) {
      const float* x = in.load(r);
      float* y = out.blank(r);
      if (op.gated()) v.up_factors(op.kind, x + n, up.data(), nullptr, n);  // y may overwrite it.
      v.activate(op.kind, x, y, nullptr, n);
      if (op.gated()) {
        v.keep_from_zero(y, n);
        v.multiply(y, up.data(), y, n);
      }
      out.store(r);
    }
  });
}

void execute(const ops::ActivationBackward& op) {
  const Vectors& v = vectors();
  const int64_t n = op.grad_out.cols;
  parallel_rows_summing(op.in, {op.grad_in_sum}, [&](int64_t begin, int64_t end, auto& sums) {
    RowBuffer in(op.in);
    RowBuffer grad_out(op.grad_out);
    RowBuffer grad_in(op.grad_in);
    RowBuffer out(op.out);
    Floats values(n);
    Floats up(op.in.cols - n);
    Floats recovered(up.size());
    Floats grad(op.in.cols);
    for (int64_t r = begin; r < end; ++r) {
      const float* x = in.load(r);
      const float* dy = grad_out.load(r);
      v.activate(op.kind, x, values.data(), grad.data(), n);
      v.multiply(grad.data(), dy, grad.data(), n);
      if (op.gated()) {
        float* grad_up = grad.data() + n;
        v.keep_from_zero(values.data(), n);
        if (op.has_result()) v.divide(x + n, values.data(), recovered.data(), n);
        v.up_factors(op.kind, op.has_result() ? recovered.data() : x + n, up.data(), grad_up, n);
        v.multiply(grad.data(), up.data(), grad.data(), n);
        v.multiply(grad_up, dy, grad_up, n);
        v.multiply(grad_up, values.data(), grad_up, n);
        v.multiply(values.data(), up.data(), values.data(), n);
      }
      if (op.dots) *op.dots.row<float>(r) += v.dot(dy, values.data(), n);
      add_to(sums[0], grad.data());
      grad_in.store(r, grad.data());
      if (op.out) out.store(r, values.data());
    }
  });
}

bool execute(const ops::Rope& op) {
  if (!ops::rotates_halves(op)) return false;
  const int64_t dim = op.heads.dim;
  const Floats weights[] = {gains_of(op.q_weight, op.weight_offset),
                            gains_of(op.k_weight, op.weight_offset)};
  parallel_rows(op.in, [&](int64_t begin, int64_t end) {
    RowBuffer in(op.in);
    RowBuffer out(op.out);
    Floats row(op.in.cols);
    for (int64_t r = begin; r < end; ++r) {
      std::copy_n(in.load(r), op.in.cols, row.data());
      for (int64_t h = 0; h < op.heads.query_heads + op.heads.kv_heads; ++h) {
        float* x = &row[h * dim];
        if (op.q_weight) {
          normalize(ops::NormKind::kRms, op.eps, x, x, dim);
          vectors().multiply(x, weights[h < op.heads.query_heads ? 0 : 1].data(), x, dim);
        }
        rotate(x, op.angles.row<float>(op.positions.data<int32_t>()[r]), dim, 1);
      }
      out.store(r, row.data());
    }
  });
  return true;
}

bool execute(const ops::RopeBackward& op) {
  if (!ops::rotates_halves(op)) return false;
  constexpr auto kRms = ops::NormKind::kRms;
  const int64_t dim = op.heads.dim;
  const Floats weights[] = {gains_of(op.q_weight, op.weight_offset),
                            gains_of(op.k_weight, op.weight_offset)};
  const std::vector<Tensor> totals = {op.grad_q_weight, op.grad_k_weight};
  parallel_rows_summing(op.grad, totals, [&](int64_t begin, int64_t end, auto& sums) {
    RowBuffer in(op.in);
    RowBuffer grad(op.grad);
    Floats unit(dim);
    for (int64_t r = begin; r < end; ++r) {
      const float* x = op.q_weight ? in.load(r) : nullptr;
      float* row = grad.load(r);
      for (int64_t h = 0; h < op.heads.query_heads + op.heads.kv_heads; ++h) {
        rotate(row + h * dim, op.angles.row<float>(op.positions.data<int32_t>()[r]), dim, -1);
        if (x == nullptr) continue;
        const int which = h < op.heads.query_heads ? 0 : 1;
        const float scale =
            normalize(kRms, op.eps, x + h * dim, unit.data(), dim).inverse_deviation;
        norm_gradient(kRms, unit.data(), scale, weights[which], row + h * dim, sums[which]);
      }
      grad.store(r);
    }
  });
  return true;
}

}  // namespace weft::cpu
