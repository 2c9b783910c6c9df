#pragma once

// A causal depthwise convolution along the tokens. It sees nothing before its sequence's start.

#include "kernels/launch.h"
#include "ops/signature.h"

namespace weft::ops {

// out[t, c] = bias[c] + the sum of filters[c, taps - 1 - back] * in[t - back, c], over the `back`
// below taps that are no more than positions[t].
struct Convolve {
  Tensor in;         // [tokens, channels]
  Tensor positions;  // int32 [1, tokens]
  Tensor filters;    // [channels, taps]
  Tensor bias;       // Optional, [1, channels].
  Tensor out;
  // For generation, and together. Each token's input is first stored at its slot and position, and
  // the earlier ones are read from there.
  int64_t capacity = 0;  // Positions in a slot.
  Tensor slots;          // int32 [1, tokens]
  Tensor cache;          // [slots * capacity, channels]

  Signature signature() {
    return {
        "convolve",
        {like("in", in, kRead, in), indices("positions", positions, in.rows),
         shaped("filters", filters, kRead, in.dtype, in.cols, filters.cols),
         optional(shaped("bias", bias, kRead, in.dtype, 1, in.cols)),
         optional(indices("slots", slots, in.rows), present(cache)),
         optional(shaped("cache", cache, kPrivate, in.dtype, cache.rows, in.cols), present(slots)),
         like("out", out, kWrite, in)},
        elements(in)};
  }
};

struct ConvolveBackward {
  Tensor in, positions, filters, grad_out;
  Tensor grad_in;
  Tensor grad_filters;  // Optional, fp32 [channels, taps]: added to.

  Signature signature() {
    return {"convolve_backward",
            {like("in", in, kRead, in), indices("positions", positions, in.rows),
             shaped("filters", filters, kRead, in.dtype, in.cols, filters.cols),
             like("grad_out", grad_out, kRead, in), like("grad_in", grad_in, kWrite, in),
             optional(shaped("grad_filters", grad_filters, kUpdate, kF32, in.cols, filters.cols))},
            elements(in)};
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher>
void launch(Launcher& launcher, const ops::Convolve& op) {
  const View in = op.in, filters = op.filters, bias = op.bias, out = op.out, cache = op.cache;
  const TypedView<int32_t> positions = op.positions, slots = op.slots;
  const int64_t taps = op.filters.cols, capacity = op.capacity;
  if (cache) {
    for_each_element(launcher, op.in.rows, op.in.cols, [=] WEFT_DEVICE(int64_t t, int64_t c) {
      cache.put(slots[t] * capacity + positions[t], c, in(t, c));
    });
  }
  const View history = cache ? cache : in;
  for_each_element(launcher, op.in.rows, op.in.cols, [=] WEFT_DEVICE(int64_t t, int64_t c) {
    const int64_t row = slots ? slots[t] * capacity + positions[t] : t;
    float sum = bias ? bias(0, c) : 0;
    for (int64_t back = 0; back < taps && back <= positions[t]; ++back)
      sum += filters(c, taps - 1 - back) * history(row - back, c);
    out.put(t, c, sum);
  });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::ConvolveBackward& op) {
  const View in = op.in, filters = op.filters, grad_out = op.grad_out, grad_in = op.grad_in;
  const TypedView<int32_t> positions = op.positions;
  const int64_t tokens = op.in.rows, taps = op.filters.cols;
  for_each_element(launcher, tokens, op.in.cols, [=] WEFT_DEVICE(int64_t t, int64_t c) {
    float sum = 0;
    for (int64_t ahead = 0; ahead < taps && t + ahead < tokens && ahead <= positions[t + ahead];
         ++ahead)
      sum += filters(c, taps - 1 - ahead) * grad_out(t + ahead, c);
    grad_in.put(t, c, sum);
  });
  if (!op.grad_filters) return;
  add_column_sums(launcher, tokens, op.grad_filters.flat(), [=] WEFT_DEVICE(int64_t t, int64_t i) {
    const int64_t c = i / taps, back = taps - 1 - i % taps;
    return Floats<1>{back <= positions[t] ? grad_out(t, c) * in(t - back, c) : 0};
  });
}

}  // namespace weft::kernels
