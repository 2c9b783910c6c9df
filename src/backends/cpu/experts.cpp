#include <algorithm>
#include <numeric>

#include "backends/cpu/kernels.h"

namespace weft::cpu {
namespace {

int64_t place_of(const Tensor& places, int64_t copy) {
  return places ? places.data<int32_t>()[copy] : copy;
}

// A counting sort, which keeps tokens in order within an expert.
void sort_by_expert(const ops::Route& op) {
  const std::span<const int32_t> choices(op.choices.data<int32_t>(), op.choices.size());
  std::vector<int32_t> next(op.groups.cols);
  for (const int32_t expert : choices) ++next[expert + 1];
  for (int64_t e = 0; e < op.load.cols; ++e) op.load.data<float>()[e] += next[e + 1];
  std::partial_sum(next.begin(), next.end(), next.begin());
  std::ranges::copy(next, op.groups.data<int32_t>());
  for (int64_t copy = 0; copy < op.choices.size(); ++copy) {
    const int32_t place = next[choices[copy]]++;
    op.places.data<int32_t>()[copy] = place;
    op.sources.data<int32_t>()[place] = static_cast<int32_t>(copy / op.choices.cols);
  }
}

}  // namespace

void execute(const ops::Route& op) {
  const Vectors& v = vectors();
  const int64_t experts = op.logits.cols;
  const int64_t k = op.choices.cols;
  parallel_rows(op.logits, [&](int64_t begin, int64_t end) {
    RowBuffer rows(op.logits);
    std::vector<int32_t> order(experts);
    std::iota(order.begin(), order.end(), 0);
    for (int64_t t = begin; t < end; ++t) {
      const float* logits = rows.load(t);
      float* p = op.probabilities.row<float>(t);
      v.affine(p, 1 / v.exponentials(logits, v.largest(logits, experts), p, experts), 0, p,
               experts);
      const auto rank = [&](int32_t e) {
        return std::pair(std::isnan(logits[e]) ? HUGE_VALF : -logits[e], e);
      };
      std::ranges::partial_sort(order, order.begin() + k, {}, rank);
      std::copy_n(order.begin(), k, op.choices.row<int32_t>(t));
      float* weights = op.weights.row<float>(t);
      for (int64_t j = 0; j < k; ++j) weights[j] = p[order[j]];
      if (op.normalize) v.affine(weights, 1 / v.sum(weights, k), 0, weights, k);
    }
  });
  sort_by_expert(op);
  if (op.load) execute(ops::ColumnSum{op.probabilities, op.load.slice_rows(1, 1)});
}

void execute(const ops::RouteBackward& op) {
  const int64_t experts = op.grad_logits.cols;
  parallel_rows(op.grad_logits, [&](int64_t begin, int64_t end) {
    RowBuffer rows(op.grad_logits);
    for (int64_t t = begin; t < end; ++t) {
      const ops::RouteGradient gradient(op.probabilities.row<float>(t), op.choices.row<int32_t>(t),
                                        op.grad_weights.row<float>(t), op.choices.cols,
                                        op.normalize);
      const float* p = op.probabilities.row<float>(t);
      float* grad = rows.blank(t);
      for (int64_t e = 0; e < experts; ++e) {
        grad[e] = gradient.of_probability(e) + op.balance * op.load.data<float>()[e];
      }
      vectors().affine(grad, 1, -vectors().dot(grad, p, experts), grad, experts);
      vectors().multiply(grad, p, grad, experts);
      rows.store(t);
    }
  });
}

void execute(const ops::Combine& op) {
  const int64_t k = op.in.rows / op.out.rows;
  parallel_rows(op.out, [&](int64_t begin, int64_t end) {
    RowBuffer in(op.in);
    RowBuffer out(op.out);
    for (int64_t t = begin; t < end; ++t) {
      float* sum = op.accumulate ? out.load(t) : out.blank(t);
      if (!op.accumulate) std::fill_n(sum, op.out.cols, 0.0F);
      for (int64_t copy = t * k; copy < (t + 1) * k; ++copy) {
        const float weight = op.weights ? op.weights.data<float>()[copy] : 1;
        vectors().add_scaled(in.load(place_of(op.places, copy)), weight, sum, op.out.cols);
      }
      out.store(t);
    }
  });
}

void execute(const ops::CombineBackward& op) {
  const int64_t k = op.weights.cols;
  parallel_rows(op.grad_out, [&](int64_t begin, int64_t end) {
    RowBuffer in(op.in);
    RowBuffer grad_out(op.grad_out);
    RowBuffer grad_in(op.grad_in);
    for (int64_t copy = begin * k; copy < end * k; ++copy) {
      const int64_t place = place_of(op.places, copy);
      const float* grad = grad_out.load(copy / k);
      op.grad_weights.data<float>()[copy] = vectors().dot(grad, in.load(place), op.in.cols);
      vectors().affine(grad, op.weights.data<float>()[copy], 0, grad_in.blank(place), op.in.cols);
      grad_in.store(place);
    }
  });
}

}  // namespace weft::cpu
