#pragma once

// RMSNorm of each group of a row's columns, such as a head, with the gate of recurrent layers.

#include "ops/activation.h"

namespace weft::ops {

// out = normalized(in) * weight * silu(gate), or with `gates_first`
// out = normalized(in * silu(gate)) * weight
struct GroupNorm {
  float eps = 0;
  bool gates_first = false;
  Tensor in;      // [tokens, groups * dim], and may be a slice of columns.
  Tensor gate;    // Optional, and alike.
  Tensor weight;  // Optional: [1, dim], which the groups share, or [1, groups * dim].
  Tensor scales;  // fp32 [tokens, groups]: 1 / sqrt(mean square + eps)
  Tensor out;

  int64_t dim() const { return in.cols / scales.cols; }
  std::vector<Argument> inputs(Access to_scales) {
    require(scales.cols > 0 && in.cols % scales.cols == 0, "group_norm: groups should be equal");
    return {strided(like("in", in, kRead, in)), optional(strided(like("gate", gate, kRead, in))),
            optional(shaped("weight", weight, kRead, in.dtype, 1,
                            weight.cols == in.cols ? in.cols : dim())),
            shaped("scales", scales, to_scales, kF32, in.rows, scales.cols)};
  }
  Signature signature() {
    Signature whole{"group_norm", inputs(kWrite), elements(in)};
    whole.arguments.push_back(like("out", out, kWrite, in));
    return whole;
  }
};

struct GroupNormBackward {
  GroupNorm forward;  // Its `out` isn't read.
  Tensor grad_out;
  Tensor grad_in, grad_gate;
  Tensor grad_weight;  // Optional.

  Signature signature() {
    const Tensor& in = forward.in;
    Signature whole{"group_norm_backward", forward.inputs(kRead), elements(in)};
    whole.arguments.insert(
        whole.arguments.end(),
        {strided(like("grad_out", grad_out, kRead, in)),
         strided(like("grad_in", grad_in, kWrite, in)),
         optional(strided(like("grad_gate", grad_gate, kWrite, in)), present(forward.gate)),
         parameter_gradient("grad_weight", grad_weight, forward.weight.cols)});
    return whole;
  }
};

}  // namespace weft::ops

namespace weft::kernels {

// Both forms are out = scale * (in * before) * weight * after, where the gate is one of the two
// factors and the other is 1.
class GroupNormTerms {
 public:
  template <int N>
  struct Pack {
    Floats<N> in, before, weight, after, gate_slope;
  };

  explicit GroupNormTerms(const ops::GroupNorm& op)
      : has_gate_(op.gate),
        gates_first_(op.gates_first),
        weight_cols_(op.weight ? op.weight.cols : 0) {}

  // An absent tensor's view should be of any other, since a compiler may load from it regardless.
  template <class V>
  WEFT_DEVICE Pack<V::kWidth> load(V in, V gate, V weight, int64_t t, int c) const {
    Floats<V::kWidth> ones = {};
    ones += 1;
    Pack<V::kWidth> p{in.load(t, c), ones, ones, ones, ones};
    if (weight_cols_ > 0) p.weight = weight.load(0, c % weight_cols_);
    if (!has_gate_) return p;
    const auto f = activate(ops::Nonlinearity::kSilu, gate.load(t, c));
    return {p.in, gates_first_ ? f.values : ones, p.weight, gates_first_ ? ones : f.values,
            f.slopes};
  }

 private:
  bool has_gate_, gates_first_;
  int weight_cols_;
};

inline Tensor or_else(const Tensor& tensor, const Tensor& other) { return tensor ? tensor : other; }

// A team takes one group of one token.
template <class Launcher>
void launch(Launcher& launcher, const ops::GroupNorm& op) {
  const GroupNormTerms terms(op);
  const TypedView<float> scales = op.scales;
  const int groups = op.scales.cols, dim = op.dim();
  const float eps = op.eps;
  for_each_row(launcher, op.scales.size(), dim,
               {op.in, or_else(op.gate, op.in), or_else(op.weight, op.in), op.out},
               [=] WEFT_DEVICE(auto team, int64_t row, auto in, auto gate, auto weight, auto out) {
                 constexpr int N = decltype(in)::kWidth;
                 const int64_t t = row / groups;
                 const int first = (row - t * groups) * dim;
                 const float squares = team.sum(dim / N, [&](int i) {
                   const auto p = terms.load(in, gate, weight, t, first + i * N);
                   return (p.in * p.before * p.in * p.before).sum();
                 });
                 const float scale = 1 / sqrtf(squares / static_cast<float>(dim) + eps);
                 team.each(dim / N, [&](int i) {
                   const auto p = terms.load(in, gate, weight, t, first + i * N);
                   out.store(t, first + i * N, p.in * p.before * scale * p.weight * p.after);
                 });
                 if (team.leads()) scales[row] = scale;
               });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::GroupNormBackward& op) {
  const ops::GroupNorm& norm = op.forward;
  const GroupNormTerms terms(norm);
  const TypedView<float> scales = norm.scales;
  const Tensor gates = or_else(norm.gate, norm.in), weights = or_else(norm.weight, norm.in);
  const int groups = norm.scales.cols, dim = norm.dim();
  const int width = weights.cols, repeats = norm.in.cols / width;
  const bool gates_first = norm.gates_first;
  add_column_sums(
      launcher, norm.in.rows * repeats, op.grad_weight, {norm.in, gates, weights, op.grad_out},
      [=] WEFT_DEVICE(int64_t row, int64_t col, auto in, auto gate, auto weight, auto grad_out) {
        const int64_t t = row / repeats;
        const int c = (row - t * repeats) * width + col;
        const auto p = terms.load(in, gate, weight, t, c);
        auto grad = grad_out.load(t, c) * p.in * p.before * p.after;
        for (int i = 0; i < decltype(in)::kWidth; ++i) grad[i] *= scales(t, (c + i) / dim);
        return grad;
      });
  for_each_row(
      launcher, norm.scales.size(), dim,
      {norm.in, gates, weights, op.grad_out, op.grad_in, op.grad_gate},
      [=] WEFT_DEVICE(auto team, int64_t row, auto in, auto gate, auto weight, auto grad_out,
                      auto grad_in, auto grad_gate) {
        constexpr int N = decltype(in)::kWidth;
        const int64_t t = row / groups;
        const int first = (row - t * groups) * dim;
        const float scale = scales[row];
        const float along = team.sum(dim / N, [&](int i) {
          const auto p = terms.load(in, gate, weight, t, first + i * N);
          return (grad_out.load(t, first + i * N) * p.weight * p.after * p.in * p.before).sum();
        });
        team.each(dim / N, [&](int i) {
          const int c = first + i * N;
          const auto p = terms.load(in, gate, weight, t, c);
          const auto grad = grad_out.load(t, c) * p.weight * scale;
          auto through = grad * p.after;  // The gradient of in * before.
          through += p.in * p.before * (-along * scale * scale * scale / static_cast<float>(dim));
          grad_in.store(t, c, through * p.before);
          if (grad_gate)
            grad_gate.store(t, c, (gates_first ? through : grad) * p.in * p.gate_slope);
        });
      });
}

}  // namespace weft::kernels
