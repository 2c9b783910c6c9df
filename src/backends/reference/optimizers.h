#pragma once

#include <algorithm>
#include <cmath>

#include "backends/reference/values.h"

namespace weft::reference {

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

inline Vector decoded(const ops::AdamW8::Moment& moment, int64_t first, int64_t count) {
  const ops::Codebook& book = *ops::records_in<ops::Codebook>(moment.book);
  const double scale = get(moment.scales, 0, first / ops::Codebook::kBlock);
  Vector values(count);
  for (int64_t i = 0; i < count; ++i)
    values[i] = book.levels[moment.codes.data<uint8_t>()[first + i]] * scale;
  return values;
}

inline void encode(const ops::AdamW8::Moment& moment, int64_t first, const Vector& values) {
  const std::span<const float> levels = ops::records_in<ops::Codebook>(moment.book)->levels;
  const double scale = std::ranges::max(values, {}, [](double x) { return std::abs(x); });
  put(moment.scales, 0, first / ops::Codebook::kBlock, scale);
  for (const double value : values) {
    const double x = value == 0 ? 0 : value / scale;
    const auto allowed = levels.subspan(levels[0] == 0 && x > 0 ? 1 : 0);
    const auto nearest =
        std::ranges::min_element(allowed, {}, [&](float level) { return std::abs(level - x); });
    moment.codes.data<uint8_t>()[first++] = static_cast<uint8_t>(&*nearest - levels.data());
  }
}

inline void execute(const ops::AdamW8& op) {
  for (int64_t first = 0; first < op.master.cols; first += ops::Codebook::kBlock) {
    const int64_t count = std::min(ops::Codebook::kBlock, op.master.cols - first);
    Vector weights = get_row(op.master, 0, first, count);
    Vector means = decoded(op.mean, first, count), variances = decoded(op.variance, first, count);
    for (int64_t i = 0; i < count; ++i)
      op.rule.apply(get(op.grad, 0, first + i), weights[i], means[i], variances[i]);
    put_row(op.master, 0, weights, first);
    put_row(op.grad, 0, Vector(count), first);
    if (op.compute_weights) put_row(op.compute_weights, 0, weights, first);
    encode(op.mean, first, means);
    encode(op.variance, first, variances);
  }
}

inline void execute(const ops::Nesterov& op) {
  for (int64_t i = 0; i < op.grad.cols; ++i) {
    const double grad = op.grad_scale * get(op.grad, 0, i);
    const double momentum = std::lerp(grad, get(op.momentum, 0, i), op.beta);
    put(op.momentum, 0, i, momentum);
    put(op.direction, 0, i, std::lerp(grad, momentum, op.beta));
    put(op.grad, 0, i, 0);
  }
}

inline void execute(const ops::Normalize& op) {
  const Tensor flat = op.matrix.flat();
  Vector values = get_row(flat, 0);
  const double norm = std::max<double>(std::sqrt(dot(values, values)), op.least);
  for (double& value : values) value /= norm;
  put_row(flat, 0, values);
}

}  // namespace weft::reference
