#pragma once

// The activations' arithmetic, for their own kernels and for those that they are fused into.

#include "backends/cuda/kernel.cuh"

namespace weft::cuda {

using ops::Nonlinearity;

__device__ inline float fast_reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

__device__ inline float fast_sigmoid(float x) { return fast_reciprocal(1 + fast_exp(-x)); }

// A logit under a soft cap. tanh(y) is 2 sigmoid(2y) - 1 in two instructions. Its error is a few of
// fp32's steps at 1, where that of tanh.approx would be 2^-11.
__device__ inline float fast_capped(float cap, float inverse_cap, float x) {
  return 2 * cap * fast_sigmoid(2 * inverse_cap * x) - cap;
}

// The cap's slope where its result is `capped`.
__device__ inline float cap_slope(float inverse_cap, float capped) {
  return 1 - (capped * inverse_cap) * (capped * inverse_cap);
}

template <int N>
struct ActivationGradients {
  Floats<N> result, grad_x, grad_up;
};

// f(x), times `up` if it is gated.
template <Nonlinearity kKind>
struct Activator {
  __device__ float gate(float x) const { return fast_sigmoid(ops::gate_argument(kKind, x)); }

  template <int N>
  __device__ Floats<N> forward(bool gated, Floats<N> x, const Floats<N>& up) const {
#pragma unroll
    for (int i = 0; i < N; ++i) {
      x[i] = ops::activation_value(kKind, x[i], gate(x[i]));
      if (gated) x[i] = ops::away_from_zero(x[i]) * ops::up_value(kKind, up[i]);
    }
    return x;
  }

  // `second` is the second half of ActivationBackward::in.
  template <int N>
  __device__ ActivationGradients<N> backward_from_saved(bool gated, const Floats<N>& x,
                                                        const Floats<N>& second,
                                                        const Floats<N>& grad) const {
    if (!ops::result_replaces_up(kKind, gated)) return backward(gated, x, second, grad);
    ActivationGradients<N> all{second};
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float own_gate = gate(x[i]);
      const float value = ops::away_from_zero(ops::activation_value(kKind, x[i], own_gate));
      const float up = second[i] * fast_reciprocal(value);
      all.grad_x[i] = grad[i] * up * ops::activation_slope(kKind, x[i], own_gate);
      all.grad_up[i] = grad[i] * value;
    }
    return all;
  }

  template <int N>
  __device__ ActivationGradients<N> backward(bool gated, const Floats<N>& x, const Floats<N>& up,
                                             const Floats<N>& grad) const {
    ActivationGradients<N> all;
#pragma unroll
    for (int i = 0; i < N; ++i) {
      const float own_gate = gate(x[i]), factor = gated ? ops::up_value(kKind, up[i]) : 1;
      const float value = ops::activation_value(kKind, x[i], own_gate);
      all.result[i] = value * factor;
      all.grad_x[i] = grad[i] * factor * ops::activation_slope(kKind, x[i], own_gate);
      all.grad_up[i] = grad[i] * value * ops::up_slope(kKind, up[i]);
    }
    return all;
  }
};

template <Nonlinearity kKind, bool kGated, class Op, class Visitor>
bool visit_if_activation(const Op& op, const Visitor& visit) {
  if (op.kind != kKind || op.gated() != kGated) return false;
  visit.template operator()<kKind, kGated>();
  return true;
}

// Fused kernels exist for the activations that MLPs have. For those, it calls
// visit.operator()<kind, gated>() and returns true.
template <class Op, class Visitor>
bool with_usual_activation(const Op& op, const Visitor& visit) {
  return visit_if_activation<Nonlinearity::kSilu, true>(op, visit) ||
         visit_if_activation<Nonlinearity::kGeluTanh, true>(op, visit) ||
         visit_if_activation<Nonlinearity::kClampedSwiglu, true>(op, visit) ||
         visit_if_activation<Nonlinearity::kGeluTanh, false>(op, visit) ||
         visit_if_activation<Nonlinearity::kRelu2, false>(op, visit);
}

}  // namespace weft::cuda
