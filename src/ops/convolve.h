#pragma once

// A short causal depthwise convolution along the tokens. It sees nothing before its sequence's
// start.

#include "ops/activation.h"
#include "ops/sums.h"

namespace weft::ops {

inline constexpr int kMostTaps = 4;  // A kernel keeps its filters in registers.

inline Argument filter_rows(Tensor& filters, const Tensor& in) {
  require(filters.cols <= kMostTaps, "convolve: the filters are too long");
  return shaped("filters", filters, kRead, in.dtype, in.cols, filters.cols);
}

// out[t, c] = bias[c] + the sum of filters[c, taps - 1 - back] * in[t - back, c], over the `back`
// below taps that are no more than positions[t]. With `silu`, it is the SiLU of that.
struct Convolve {
  bool silu = false;
  Tensor in;         // [tokens, channels]
  Tensor positions;  // int32 [1, tokens]
  Tensor filters;    // [channels, taps]
  Tensor bias;       // Optional, [1, channels].
  Tensor out;
  // For generation, and together. A slot's tokens are neighbours, and `recent` has the inputs that
  // came before them: that of position p is the slot's (p % taps)-th run of channels.
  Tensor slots;   // int32 [1, tokens]
  Tensor recent;  // fp32 [slots, taps * channels]

  Signature signature() {
    return {"convolve",
            {strided(like("in", in, kRead, in)), indices("positions", positions, in.rows),
             filter_rows(filters, in), optional(shaped("bias", bias, kRead, in.dtype, 1, in.cols)),
             optional(indices("slots", slots, in.rows), present(recent)),
             optional(shaped("recent", recent, kUpdate, kF32, recent.rows, filters.size()),
                      present(slots)),
             like("out", out, kWrite, in)},
            elements(in)};
  }
};

struct ConvolveBackward {
  bool silu = false;
  Tensor in, positions, filters, bias;
  Tensor grad;  // Of `out`. With `silu`, a kernel may overwrite it.
  Tensor grad_in;
  Tensor grad_filters;  // Optional, fp32 [channels, taps]: added to.
  Tensor grad_bias;     // Optional.

  Signature signature() {
    return {"convolve_backward",
            {strided(like("in", in, kRead, in)), indices("positions", positions, in.rows),
             filter_rows(filters, in), optional(shaped("bias", bias, kRead, in.dtype, 1, in.cols)),
             like("grad", grad, silu ? kPrivate : kRead, in),
             strided(like("grad_in", grad_in, kWrite, in)),
             optional(shaped("grad_filters", grad_filters, kUpdate, kF32, in.cols, filters.cols)),
             parameter_gradient("grad_bias", grad_bias, in.cols)},
            elements(in)};
  }
};

}  // namespace weft::ops

namespace weft::kernels {

// Slides the filters of a pack of channels along a run of tokens, so that each value is loaded
// once.
class SlidingFilters {
 public:
  static constexpr int kRun = 16;

  template <class ConvolveOp>
  explicit SlidingFilters(const ConvolveOp& op)
      : filters_(op.filters),
        bias_(op.bias ? op.bias : op.filters.flat()),
        positions_(op.positions),
        tokens_(op.in.rows),
        taps_(op.filters.cols),
        has_bias_(op.bias) {}

  int64_t runs() const { return ceil_div(tokens_, kRun); }

  // Calls visit(t, the sum before any SiLU) for each token of the run.
  template <class In, class Visit>
  WEFT_DEVICE void forward(const In& in, int64_t run, int64_t c, const Visit& visit) const {
    Window<In::kWidth> window = start<In::kWidth>(c);
    typename In::Pack bias = {};
    for (int i = 0; i < In::kWidth; ++i) bias[i] = has_bias_ ? bias_(0, c + i) : 0;
    const int64_t first = run * kRun, end = first + kRun < tokens_ ? first + kRun : tokens_;
    for (int64_t t = first > 0 ? first - taps_ + 1 : 0; t < end; ++t) {
      window.push(in.load(t, c));
      if (t >= first) visit(t, window.sum(bias, [&](int back) { return back <= positions_[t]; }));
    }
  }

  // The transpose: calls visit(t, the gradient of in[t]), from the gradient of the sums.
  template <class In, class Visit>
  WEFT_DEVICE void backward(const In& grad, int64_t run, int64_t c, const Visit& visit) const {
    Window<In::kWidth> window = start<In::kWidth>(c);
    const int64_t first = run * kRun, end = first + kRun + taps_ - 1;
    for (int64_t t = (end < tokens_ ? end : tokens_) - 1; t >= first; --t) {
      window.push(grad.load(t, c));
      const auto sees_it = [&](int ahead) {
        return t + ahead < tokens_ && ahead <= positions_[t + ahead];
      };
      if (t < first + kRun) visit(t, window.sum({}, sees_it));
    }
  }

 private:
  // Entry i of each array is for the value that was pushed i steps ago.
  template <int N>
  struct Window {
    Floats<N> weights[ops::kMostTaps], values[ops::kMostTaps];

    WEFT_DEVICE void push(const Floats<N>& value) {
      for (int i = ops::kMostTaps - 1; i > 0; --i) values[i] = values[i - 1];
      values[0] = value;
    }
    template <class Counts>
    WEFT_DEVICE Floats<N> sum(Floats<N> total, const Counts& counts) const {
      for (int i = 0; i < ops::kMostTaps; ++i) {
        if (counts(i)) total += weights[i] * values[i];
      }
      return total;
    }
  };

  template <int N>
  WEFT_DEVICE Window<N> start(int64_t c) const {
    Window<N> window = {};
    for (int back = 0; back < ops::kMostTaps; ++back) {
      for (int i = 0; i < N && back < taps_; ++i)
        window.weights[back][i] = filters_(c + i, taps_ - 1 - back);
    }
    return window;
  }

  View filters_, bias_;
  TypedView<int32_t> positions_;
  int64_t tokens_;
  int taps_;
  bool has_bias_;
};

template <class Launcher>
void convolve_from_recent(Launcher& launcher, const ops::Convolve& op) {
  const View in = op.in, filters = op.filters, bias = op.bias, out = op.out, recent = op.recent;
  const TypedView<int32_t> positions = op.positions, slots = op.slots;
  const int64_t tokens = op.in.rows, channels = op.in.cols;
  const int taps = op.filters.cols;
  const bool silu = op.silu;
  for_each_element(launcher, tokens, channels, [=] WEFT_DEVICE(int64_t t, int64_t c) {
    float sum = bias ? bias(0, c) : 0;
    for (int back = 0; back < taps && back <= positions[t]; ++back) {
      const bool is_here = back <= t && slots[t - back] == slots[t];
      sum += filters(c, taps - 1 - back) *
             (is_here ? in(t - back, c)
                      : recent(slots[t], (positions[t] - back) % taps * channels + c));
    }
    out.put(t, c, silu ? sum * ops::sigmoid(sum) : sum);
  });
  for_each_element(launcher, tokens, channels, [=] WEFT_DEVICE(int64_t t, int64_t c) {
    if (t + taps >= tokens || slots[t + taps] != slots[t])
      recent.put(slots[t], positions[t] % taps * channels + c, in(t, c));
  });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::Convolve& op) {
  if (op.recent) return convolve_from_recent(launcher, op);
  const SlidingFilters filters(op);
  const bool silu = op.silu;
  for_each_pack(launcher, filters.runs(), op.in.cols, {op.in, op.out},
                [=] WEFT_DEVICE(int64_t run, int64_t c, auto in, auto out) {
                  filters.forward(in, run, c, [&](int64_t t, const auto& sum) {
                    out.store(t, c, silu ? activate(ops::Nonlinearity::kSilu, sum).values : sum);
                  });
                });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::ConvolveBackward& op) {
  const SlidingFilters filters(op);
  if (op.silu) {
    for_each_pack(launcher, filters.runs(), op.in.cols, {op.in, op.grad},
                  [=] WEFT_DEVICE(int64_t run, int64_t c, auto in, auto grad) {
                    filters.forward(in, run, c, [&](int64_t t, const auto& sum) {
                      const auto slopes = activate(ops::Nonlinearity::kSilu, sum).slopes;
                      grad.store(t, c, grad.load(t, c) * slopes);
                    });
                  });
  }
  for_each_pack(launcher, filters.runs(), op.in.cols, {op.grad, op.grad_in},
                [=] WEFT_DEVICE(int64_t run, int64_t c, auto grad, auto grad_in) {
                  filters.backward(grad, run, c,
                                   [&](int64_t t, const auto& sum) { grad_in.store(t, c, sum); });
                });
  if (op.grad_bias) launch(launcher, ops::ColumnSum{op.grad, op.grad_bias});
  if (!op.grad_filters) return;
  const View in = op.in, grad = op.grad;
  const TypedView<int32_t> positions = op.positions;
  const int taps = op.filters.cols;
  add_column_sums(launcher, op.in.rows, op.grad_filters.flat(),
                  [=] WEFT_DEVICE(int64_t t, int64_t index) {
                    const int i = index, c = i / taps, back = taps - 1 - i % taps;
                    return Floats<1>{back <= positions[t] ? grad(t, c) * in(t - back, c) : 0};
                  });
}

}  // namespace weft::kernels
