#pragma once

#include <algorithm>
#include <numeric>

#include "backends/reference/values.h"

namespace weft::reference {

inline int64_t place_of(const Tensor& places, int64_t token, int64_t copy, int64_t k) {
  return places ? index_at(places, token, copy) : token * k + copy;
}

inline Vector chosen_probabilities(const Tensor& probabilities, const Tensor& choices,
                                   int64_t token) {
  Vector chosen(choices.cols);
  for (int64_t j = 0; j < choices.cols; ++j) {
    chosen[j] = get(probabilities, token, index_at(choices, token, j));
  }
  return chosen;
}

inline double total_of(const Vector& values) {
  return std::accumulate(values.begin(), values.end(), 0.0);
}

// The indices of the values, from the largest.
inline std::vector<int32_t> order_of(const Vector& values) {
  std::vector<int32_t> order(values.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](int32_t a, int32_t b) { return values[a] > values[b]; });
  return order;
}

inline Vector scores_of(Vector logits, ops::Scoring scoring) {
  if (scoring == ops::Scoring::kSoftmax) {
    softmax(logits);
  } else {
    for (double& value : logits) value = ops::sigmoid(value);
  }
  return logits;
}

// All experts, in the order in which a token with these scores chooses them.
inline std::vector<int32_t> order_of_choice(const ops::Route& op, Vector scores) {
  for (int64_t e = 0; e < op.bias.cols; ++e) scores[e] += get(op.bias, 0, e);
  if (op.expert_groups == 1) return order_of(scores);
  const int64_t size = op.logits.cols / op.expert_groups;
  Vector group_scores;
  for (auto first = scores.begin(); first != scores.end(); first += size) {
    Vector group(first, first + size);
    std::ranges::sort(group, std::greater());
    group_scores.push_back(group[0] + group[1]);
  }
  const std::vector<int32_t> groups = order_of(group_scores);
  for (int64_t i = op.chosen_groups; i < op.expert_groups; ++i) {
    std::fill_n(scores.begin() + groups[i] * size, size, -HUGE_VAL);
  }
  return order_of(scores);
}

inline void execute(const ops::Route& op) {
  const int64_t experts = op.logits.cols;
  const int64_t k = op.choices.cols;
  Vector shares(experts);
  for (int64_t t = 0; t < op.logits.rows; ++t) {
    const Vector scores = scores_of(get_row(op.logits, t), op.scoring);
    put_row(op.probabilities, t, scores);
    std::copy_n(order_of_choice(op, scores).begin(), k, op.choices.row<int32_t>(t));
    const Vector chosen = chosen_probabilities(op.probabilities, op.choices, t);
    const double total = op.normalize ? total_of(chosen) + ops::kLeastScoreSum : 1;
    for (int64_t j = 0; j < k; ++j) put(op.weights, t, j, op.scale * chosen[j] / total);
    const double all = total_of(scores) + ops::kLeastScoreSum;
    for (int64_t e = 0; e < experts; ++e) shares[e] += scores[e] / all;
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
  if (op.load) add_to(op.load.slice_rows(1, 1), shares);
}

inline void execute(const ops::RouteBackward& op) {
  for (int64_t t = 0; t < op.grad_logits.rows; ++t) {
    const Vector probabilities = get_row(op.probabilities, t);
    const Vector chosen = chosen_probabilities(op.probabilities, op.choices, t);
    const Vector grad_weights = get_row(op.grad_weights, t);
    const double total = op.normalize ? total_of(chosen) + ops::kLeastScoreSum : 1;
    const double shift = op.normalize ? dot(grad_weights, chosen) / total : 0;
    Vector grad = op.load ? get_row(op.load, 0) : Vector(probabilities.size());
    for (double& value : grad) value *= op.balance;
    for (int64_t j = 0; j < op.choices.cols; ++j) {
      grad[index_at(op.choices, t, j)] += op.scale * (grad_weights[j] - shift) / total;
    }
    const double expected = dot(grad, probabilities);
    for (int64_t e = 0; e < op.grad_logits.cols; ++e) {
      const double p = probabilities[e];
      put(op.grad_logits, t, e,
          op.scoring == ops::Scoring::kSoftmax ? p * (grad[e] - expected) : p * (1 - p) * grad[e]);
    }
  }
}

inline void execute(const ops::Distribute& op) {
  for (int64_t t = 0; t < op.in.rows; ++t) {
    for (int64_t j = 0; j < op.places.cols; ++j) {
      Vector row = get_row(op.in, t);
      for (double& value : row)
        value *= op.weights ? ops::away_from_zero(get(op.weights, t, j)) : 1;
      put_row(op.out, index_at(op.places, t, j), row);
    }
  }
}

inline void execute(const ops::Combine& op) {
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

inline void execute(const ops::CombineBackward& op) {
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
