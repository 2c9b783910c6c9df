#pragma once

// Activations. Their formulas serve every back end: T is float, or double in `reference`.

#include <cmath>
#include <type_traits>

#include "kernels/launch.h"
#include "ops/signature.h"

namespace weft::ops {

// Their numbers go into checkpoints, so a new one comes last.
enum class Nonlinearity : uint8_t {
  kGeluTanh,
  kGelu,
  kSilu,
  kRelu,
  kSigmoid,
  kRelu2,          // relu(x)^2
  kClampedSwiglu,  // gpt-oss's, always gated: g * sigmoid(1.702 g) * (u + 1), of clamped g and u.
};

// Calls visit(kind) with the kind as a compile-time constant.
template <class Visitor>
void with_nonlinearity(Nonlinearity kind, const Visitor& visit) {
  using N = Nonlinearity;
  if (kind == N::kGeluTanh) visit(std::integral_constant<N, N::kGeluTanh>());
  if (kind == N::kGelu) visit(std::integral_constant<N, N::kGelu>());
  if (kind == N::kSilu) visit(std::integral_constant<N, N::kSilu>());
  if (kind == N::kRelu) visit(std::integral_constant<N, N::kRelu>());
  if (kind == N::kSigmoid) visit(std::integral_constant<N, N::kSigmoid>());
  if (kind == N::kRelu2) visit(std::integral_constant<N, N::kRelu2>());
  if (kind == N::kClampedSwiglu) visit(std::integral_constant<N, N::kClampedSwiglu>());
}

template <class T>
WEFT_SCALAR T sigmoid(T x) {
  return 1 / (1 + std::exp(-x));
}

// GELU's tanh form is x * sigmoid(kGeluLinear * x + kGeluCubic * x^3).
constexpr double kGeluLinear = 1.5957691216057308;  // 2 * sqrt(2 / pi)
constexpr double kGeluCubic = kGeluLinear * 0.044715;

// The clamped SwiGLU limits its gate from above, and `up` on both sides. As in torch.clamp, a value
// at the limit still has a gradient, and a NaN stays one.
constexpr double kSwigluLimit = 7, kSwigluSharpness = 1.702;

template <class T>
WEFT_SCALAR T below_limit(T x) {
  return x > T(kSwigluLimit) ? T(kSwigluLimit) : x;
}

// Most nonlinearities are built on gate = sigmoid(gate_argument(x)). That is the costly part, so
// each back end computes it in its own way, and passes it to the two functions that follow.
template <class T>
WEFT_SCALAR T gate_argument(Nonlinearity kind, T x) {
  if (kind == Nonlinearity::kClampedSwiglu) return T(kSwigluSharpness) * below_limit(x);
  return kind == Nonlinearity::kGeluTanh ? x * (T(kGeluLinear) + T(kGeluCubic) * x * x) : x;
}

template <class T>
WEFT_SCALAR T normal_cdf(T x) {
  return (1 + std::erf(x * T(0.7071067811865476))) / 2;
}

template <class T>
WEFT_SCALAR T activation_value(Nonlinearity kind, T x, T gate) {
  if (kind == Nonlinearity::kGelu) return x * normal_cdf(x);
  if (kind == Nonlinearity::kRelu) return x < 0 ? T(0) : x;
  if (kind == Nonlinearity::kRelu2) return x < 0 ? T(0) : x * x;
  if (kind == Nonlinearity::kClampedSwiglu) return below_limit(x) * gate;
  return kind == Nonlinearity::kSigmoid ? gate : x * gate;
}

template <class T>
WEFT_SCALAR T activation_slope(Nonlinearity kind, T x, T gate) {
  if (kind == Nonlinearity::kGelu) {
    return normal_cdf(x) + x * T(0.3989422804014327) * std::exp(-x * x / 2);
  }
  if (kind == Nonlinearity::kRelu) return x > 0 ? T(1) : T(0);
  if (kind == Nonlinearity::kRelu2) return x > 0 ? 2 * x : T(0);
  if (kind == Nonlinearity::kSigmoid) return gate * (1 - gate);
  if (kind == Nonlinearity::kClampedSwiglu)
    return x > T(kSwigluLimit) ? T(0) : gate + x * gate * (1 - gate) * T(kSwigluSharpness);
  const T inner = kind == Nonlinearity::kSilu ? T(1) : T(kGeluLinear) + T(3 * kGeluCubic) * x * x;
  return gate + x * gate * (1 - gate) * inner;
}

// What a gated activation multiplies f(gate) by, and its slope.
template <class T>
WEFT_SCALAR T up_value(Nonlinearity kind, T up) {
  if (kind != Nonlinearity::kClampedSwiglu) return up;
  return (up < -T(kSwigluLimit) ? -T(kSwigluLimit) : below_limit(up)) + 1;
}

template <class T>
WEFT_SCALAR T up_slope(Nonlinearity kind, T up) {
  return kind == Nonlinearity::kClampedSwiglu && std::fabs(up) > T(kSwigluLimit) ? T(0) : T(1);
}

// A factor that a backward can divide out again. The change is far too small for any sum to show.
template <class T>
WEFT_SCALAR T away_from_zero(T x) {
  constexpr T kLeast = T(0x1p-60);
  return std::fabs(x) < kLeast ? kLeast : x;
}

// A floating-point product keeps its relative precision however small a factor is, so these gated
// activations find `up` again by dividing their result by f(gate). An MLP then saves the result in
// up's place, and neither writes `up` nor computes the result a second time.
WEFT_SCALAR constexpr bool result_replaces_up(Nonlinearity kind, bool gated) {
  return gated && (kind == Nonlinearity::kSilu || kind == Nonlinearity::kGeluTanh);
}

// out = f(in). If `in` is twice as wide as `out`, it is [gate | up], and out =
// away_from_zero(f(gate)) * up_value(up), which may overwrite `up`.
struct Activation {
  Nonlinearity kind = Nonlinearity::kSilu;
  Tensor in, out;

  bool gated() const { return in.cols != out.cols; }
  Signature signature() {
    return {"activation",
            {shaped("in", in, kRead, out.dtype, out.rows, out.cols * (gated() ? 2 : 1)),
             strided(like("out", out, kWrite, out))},
            elements(out)};
  }
};

// grad_in may overwrite `in`, and `out` may overwrite grad_out.
struct ActivationBackward {
  Nonlinearity kind = Nonlinearity::kSilu;
  Tensor in;  // The forward's, but [gate | result] if has_result().
  Tensor grad_out, grad_in;
  Tensor out;          // Optional: the forward's result again, so that it needn't be kept.
  Tensor grad_in_sum;  // Optional, as in NormBackward.
  Tensor dots;         // Optional, fp32 [rows, 1]: += each row's grad_out · result.

  bool gated() const { return in.cols != grad_out.cols; }
  bool has_result() const { return result_replaces_up(kind, gated()); }
  Signature signature() {
    require(!(has_result() && out), "activation_backward: `in` has the result already");
    return {
        "activation_backward",
        {shaped("in", in, kRead, grad_out.dtype, grad_out.rows, grad_out.cols * (gated() ? 2 : 1)),
         like("grad_out", grad_out, kRead, grad_out), like("grad_in", grad_in, kWrite, in),
         optional(like("out", out, kWrite, grad_out)),
         parameter_gradient("grad_in_sum", grad_in_sum, in.cols),
         optional(shaped("dots", dots, kUpdate, kF32, in.rows, 1))},
        elements(grad_out)};
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <int N>
struct ValuesAndSlopes {
  Floats<N> values, slopes;
};

template <int N>
WEFT_DEVICE ValuesAndSlopes<N> activate(ops::Nonlinearity kind, const Floats<N>& x) {
  ValuesAndSlopes<N> f;
  for (int i = 0; i < N; ++i) {
    const float gate = ops::sigmoid(ops::gate_argument(kind, x[i]));
    f.values[i] = ops::activation_value(kind, x[i], gate);
    f.slopes[i] = ops::activation_slope(kind, x[i], gate);
  }
  return f;
}

template <int N>
WEFT_DEVICE ValuesAndSlopes<N> up_factors(ops::Nonlinearity kind, const Floats<N>& up) {
  ValuesAndSlopes<N> u;
  for (int i = 0; i < N; ++i) {
    u.values[i] = ops::up_value(kind, up[i]);
    u.slopes[i] = ops::up_slope(kind, up[i]);
  }
  return u;
}

template <int N>
WEFT_DEVICE Floats<N> away_from_zero(Floats<N> x) {
  for (int i = 0; i < N; ++i) x[i] = ops::away_from_zero(x[i]);
  return x;
}

// An activation's result, and its slopes by each half of its input.
template <int N>
struct ResultAndSlopes {
  Floats<N> result, by_gate, by_up;
};

// `up` is the result instead if `is_result`, and is ignored unless `gated`.
template <int N>
WEFT_DEVICE ResultAndSlopes<N> differentiate(ops::Nonlinearity kind, const Floats<N>& x,
                                             Floats<N> up, bool gated, bool is_result) {
  const ValuesAndSlopes<N> f = activate(kind, x);
  if (!gated) return {f.values, f.slopes, {}};
  const Floats<N> values = away_from_zero(f.values);
  for (int i = 0; i < N && is_result; ++i) up[i] /= values[i];
  const ValuesAndSlopes<N> u = up_factors(kind, up);
  return {values * u.values, f.slopes * u.values, values * u.slopes};
}

template <class Launcher>
void launch(Launcher& launcher, const ops::Activation& op) {
  const ops::Nonlinearity kind = op.kind;
  const int64_t width = op.out.cols;
  const bool gated = op.gated();
  for_each_pack(launcher, op.out.rows, width, {op.in, op.out},
                [=] WEFT_DEVICE(int64_t r, int64_t c, auto in, auto out) {
                  auto values = activate(kind, in.load(r, c)).values;
                  if (gated)
                    values =
                        away_from_zero(values) * up_factors(kind, in.load(r, width + c)).values;
                  out.store(r, c, values);
                });
}

// Differentiates at a pack of what an ActivationBackward has as `in`.
class SavedActivation {
 public:
  explicit SavedActivation(const ops::ActivationBackward& op)
      : kind_(op.kind), up_(op.in.cols - op.grad_out.cols), has_result_(op.has_result()) {}

  template <class In>
  WEFT_DEVICE auto operator()(const In& in, int64_t row, int64_t col) const {
    return differentiate(kind_, in.load(row, col), in.load(row, up_ + col), up_ > 0, has_result_);
  }
  // Stores the pack's gradients, and returns its part of the row's dot product.
  template <class View>
  WEFT_DEVICE float backward(int64_t row, int64_t col, const View& in, const View& grad_out,
                             const View& grad_in, const View& out) const {
    const auto grad = grad_out.load(row, col);
    const auto f = (*this)(in, row, col);
    grad_in.store(row, col, grad * f.by_gate);
    if (up_ > 0) grad_in.store(row, up_ + col, grad * f.by_up);
    if (out) out.store(row, col, f.result);
    return (grad * f.result).sum();
  }

 private:
  ops::Nonlinearity kind_;
  int64_t up_;  // Its first column, or 0.
  bool has_result_;
};

template <class Launcher>
void launch(Launcher& launcher, const ops::ActivationBackward& op) {
  const SavedActivation at(op);
  const int64_t width = op.grad_out.cols;
  // The sums come first, from the inputs: grad_in is rounded, and may overwrite them.
  add_column_sums(launcher, op.in.rows, op.grad_in_sum, {op.in, op.grad_out},
                  [=] WEFT_DEVICE(int64_t r, int64_t col, auto in, auto grad_out) {
                    const int64_t c = col < width ? col : col - width;
                    const auto f = at(in, r, c);
                    return grad_out.load(r, c) * (col < width ? f.by_gate : f.by_up);
                  });
  if (!op.dots) {
    return for_each_pack(
        launcher, op.in.rows, width, {op.in, op.grad_out, op.grad_in, op.out},
        [=] WEFT_DEVICE(int64_t r, int64_t c, auto in, auto grad_out, auto grad_in, auto out) {
          at.backward(r, c, in, grad_out, grad_in, out);
        });
  }
  const TypedView<float> dots = op.dots;
  for_each_row(
      launcher, op.in.rows, width, {op.in, op.grad_out, op.grad_in, op.out},
      [=] WEFT_DEVICE(auto team, int64_t r, auto in, auto grad_out, auto grad_in, auto out) {
        constexpr int N = decltype(in)::kWidth;
        const float dot = team.sum(static_cast<int>(width / N), [&](int i) {
          return at.backward(r, i * N, in, grad_out, grad_in, out);
        });
        if (team.leads()) dots[r] += dot;
      });
}

}  // namespace weft::kernels
