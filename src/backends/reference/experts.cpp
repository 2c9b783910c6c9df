#include <algorithm>
#include <numeric>

#include "backends/reference/kernels.h"

namespace weft::reference {
namespace {

int64_t place_of(const Tensor& places, int64_t token, int64_t copy, int64_t k) {
  return places ? index_at(places, token, copy) : token * k + copy;
}

Vector chosen_probabilities(const Tensor& probabilities, const Tensor& choices, int64_t token) {
  Vector chosen(choices.cols);
  for (int64_t j = 0; j < choices.cols; ++j) {
    chosen[j] = get(probabilities, token, index_at(choices, token, j));
  }
  return chosen;
}

double total_of(const Vector& values) { return std::accumulate(values.begin(), values.end(), 0.0); }

}  // namespace

void execute(const ops::Route& op) {
  const int64_t experts = op.logits.cols;
  const int64_t k = op.choices.cols;
  for (int64_t t = 0; t < op.logits.rows; ++t) {
    Vector scores = get_row(op.logits, t);
    std::vector<int32_t> order(experts);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::stable_sort(order, [&](int32_t a, int32_t b) { return scores[a] > scores[b]; });
    std::copy_n(order.begin(), k, op.choices.row<int32_t>(t));
    softmax(scores);
    put_row(op.probabilities, t, scores);
    const Vector chosen = chosen_probabilities(op.probabilities, op.choices, t);
    for (int64_t j = 0; j < k; ++j) {
      put(op.weights, t, j, chosen[j] / (op.normalize ? total_of(chosen) : 1));
    }
  }
  int32_t place = 0;
  index_at(op.groups, 0, 0) = 0;
  for (int64_t e = 0; e < experts; ++e) {
    for (int64_t copy = 0; copy < op.choices.size(); ++copy) {
      if (op.choices.data<int32_t>()[copy] != e) continue;
      op.places.data<int32_t>()[copy] = place;
      index_at(op.sources, 0, place++) = static_cast<int32_t>(copy / k);
    }
    index_at(op.groups, 0, e + 1) = place;
    if (op.load) put(op.load, 0, e, place - index_at(op.groups, 0, e), true);
  }
  if (op.load) execute(ops::ColumnSum{op.probabilities, op.load.slice_rows(1, 1)});
}

void execute(const ops::RouteBackward& op) {
  for (int64_t t = 0; t < op.grad_logits.rows; ++t) {
    const Vector probabilities = get_row(op.probabilities, t);
    const Vector chosen = chosen_probabilities(op.probabilities, op.choices, t);
    const Vector grad_weights = get_row(op.grad_weights, t);
    const double total = op.normalize ? total_of(chosen) : 1;
    const double shift = op.normalize ? dot(grad_weights, chosen) / total : 0;
    Vector grad = get_row(op.load, 0);
    for (double& value : grad) value *= op.balance;
    for (int64_t j = 0; j < op.choices.cols; ++j) {
      grad[index_at(op.choices, t, j)] += (grad_weights[j] - shift) / total;
    }
    const double expected = dot(grad, probabilities);
    for (int64_t e = 0; e < op.grad_logits.cols; ++e) {
      put(op.grad_logits, t, e, probabilities[e] * (grad[e] - expected));
    }
  }
}

void execute(const ops::Combine& op) {
  const int64_t k = op.in.rows / op.out.rows;
  for (int64_t t = 0; t < op.out.rows; ++t) {
    for (int64_t c = 0; c < op.out.cols; ++c) {
      double sum = 0;
      for (int64_t j = 0; j < k; ++j) {
        sum +=
            (op.weights ? get(op.weights, t, j) : 1) * get(op.in, place_of(op.places, t, j, k), c);
      }
      put(op.out, t, c, sum, op.accumulate);
    }
  }
}

void execute(const ops::CombineBackward& op) {
  for (int64_t t = 0; t < op.grad_out.rows; ++t) {
    for (int64_t j = 0; j < op.weights.cols; ++j) {
      const int64_t place = place_of(op.places, t, j, op.weights.cols);
      Vector grad = get_row(op.grad_out, t);
      put(op.grad_weights, t, j, dot(grad, get_row(op.in, place)));
      for (double& value : grad) value *= get(op.weights, t, j);
      put_row(op.grad_in, place, grad);
    }
  }
}

}  // namespace weft::reference
