#pragma once

// Takes a token's k copies to their experts' rows, and brings the results back together. See
// ops/route.h.

#include "kernels/launch.h"
#include "ops/activation.h"

namespace weft::ops {

// out[places[t, j]] = away_from_zero(weights[t, j]) * in[t]. Unlike a look-up in the sorted order,
// it reads each token once.
struct Distribute {
  Tensor in;      // [tokens, width]
  Tensor places;  // int32 [tokens, k]
  Tensor out;
  Tensor weights;  // Optional: without it, all are 1.

  Signature signature() {
    return {"distribute",
            {like("in", in, kRead, in), shaped("places", places, kRead, kI32, in.rows, places.cols),
             optional(shaped("weights", weights, kRead, kF32, in.rows, places.cols)),
             shaped("out", out, kWrite, in.dtype, places.size(), in.cols)}};
  }
};

// out[t] (+)= the sum over j of weights[t, j] * in[places[t, j]].
struct Combine {
  Tensor in;       // [tokens * k, width]
  Tensor places;   // Optional: without it, copies stand in their tokens' order.
  Tensor weights;  // Optional: without it, all are 1.
  Tensor out;      // [tokens, width]. Without places, and with k = 1, it may be `in`.
  bool accumulate = false;

  Signature signature() {
    const int64_t k = in.rows / std::max<int64_t>(out.rows, 1);
    return {"combine",
            {shaped("in", in, kRead, out.dtype, out.rows * k, out.cols),
             optional(shaped("places", places, kRead, kI32, out.rows, k)),
             optional(shaped("weights", weights, kRead, kF32, out.rows, k)),
             like("out", out, written(accumulate), out)},
            elements(in)};
  }
};

// grad_in may overwrite `in`.
struct CombineBackward {
  Tensor in;
  Tensor places;  // Optional.
  Tensor weights, grad_out;
  Tensor grad_in, grad_weights;

  Signature signature() {
    return {"combine_backward",
            {shaped("in", in, kRead, grad_out.dtype, weights.size(), grad_out.cols),
             optional(shaped("places", places, kRead, kI32, grad_out.rows, weights.cols)),
             shaped("weights", weights, kRead, kF32, grad_out.rows, weights.cols),
             like("grad_out", grad_out, kRead, grad_out), like("grad_in", grad_in, kWrite, in),
             like("grad_weights", grad_weights, kWrite, weights)},
            elements(in)};
  }
};

// CombineBackward's grad_weights without its `in`. Distribute gives its grad_in, and each row's
// grad_in · in is then its weight times that weight's gradient.
struct RouterWeightsBackward {
  Tensor dots;  // fp32 [tokens * k, 1], in the sorted order.
  Tensor places, weights, grad_weights;

  Signature signature() {
    return {"router_weights_backward",
            {shaped("dots", dots, kRead, kF32, places.size(), 1),
             shaped("places", places, kRead, kI32, places.rows, places.cols),
             shaped("weights", weights, kRead, kF32, places.rows, places.cols),
             like("grad_weights", grad_weights, kWrite, weights)},
            elements(weights)};
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher>
void launch(Launcher& launcher, const ops::Distribute& op) {
  const TypedView<int32_t> places = op.places;
  const TypedView<float> weights = op.weights;
  const int k = op.places.cols;
  for_each_pack(launcher, op.in.rows, op.in.cols, {op.in, op.out},
                [=] WEFT_DEVICE(int64_t t, int64_t c, auto in, auto out) {
                  const auto values = in.load(t, c);
                  for (int j = 0; j < k; ++j) {
                    const float weight = weights ? ops::away_from_zero(weights(t, j)) : 1;
                    out.store(places(t, j), c, values * weight);
                  }
                });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::RouterWeightsBackward& op) {
  const TypedView<int32_t> places = op.places;
  const TypedView<float> dots = op.dots, weights = op.weights, grad_weights = op.grad_weights;
  for_each_element(launcher, 1, op.places.size(), [=] WEFT_DEVICE(int64_t, int64_t copy) {
    grad_weights[copy] = dots[places[copy]] / ops::away_from_zero(weights[copy]);
  });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::Combine& op) {
  const TypedView<int32_t> places = op.places;
  const TypedView<float> weights = op.weights;
  const int k = op.in.rows / op.out.rows;
  const bool accumulate = op.accumulate;
  for_each_pack(launcher, op.out.rows, op.out.cols, {op.in, op.out},
                [=] WEFT_DEVICE(int64_t t, int64_t c, auto in, auto out) {
                  typename decltype(out)::Pack sum = {};
                  if (accumulate) sum = out.load(t, c);
                  for (int j = 0; j < k; ++j) {
                    const int64_t copy = t * k + j;
                    sum += in.load(places ? places[copy] : copy, c) * (weights ? weights[copy] : 1);
                  }
                  out.store(t, c, sum);
                });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::CombineBackward& op) {
  const TypedView<int32_t> places = op.places;
  const TypedView<float> weights = op.weights, grad_weights = op.grad_weights;
  const int k = op.weights.cols, width = op.in.cols;
  for_each_row(launcher, op.in.rows, width, {op.in, op.grad_out, op.grad_in},
               [=] WEFT_DEVICE(auto team, int64_t copy, auto in, auto grad_out, auto grad_in) {
                 constexpr int N = decltype(in)::kWidth;
                 const int64_t token = copy / k, place = places ? places[copy] : copy;
                 const float weight = weights[copy];
                 const float along = team.sum(width / N, [&](int i) {
                   const auto x = in.load(place, i * N), grad = grad_out.load(token, i * N);
                   grad_in.store(place, i * N, grad * weight);
                   return (grad * x).sum();
                 });
                 if (team.leads()) grad_weights[copy] = along;
               });
}

}  // namespace weft::kernels
