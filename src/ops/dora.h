#pragma once

// DoRA gives each row of W + scale · B A a trained length, its magnitude. That multiplies each
// column of the layer's result by a gain: the row's magnitude over its norm.

#include "kernels/launch.h"
#include "ops/signature.h"

namespace weft::ops {

// The squared norm of each row of W + scale · B A, from small products, so that B A never exists.
// For a row w and its row b, that is w · w + 2 scale · b · (A w) + scale² · b · (A Aᵀ b).
struct AdaptedNorms {
  Tensor weight;    // [outputs, inputs]
  Tensor b;         // [outputs, rank]
  Tensor weight_a;  // fp32 [outputs, rank]: W Aᵀ
  Tensor gram;      // fp32 [rank, rank]: A Aᵀ
  Tensor squares;   // fp32 [1, outputs]
  float scale = 1;

  Signature signature() {
    return {"adapted_norms",
            {like("weight", weight, kRead, weight),
             shaped("b", b, kRead, weight.dtype, weight.rows, b.cols),
             shaped("weight_a", weight_a, kRead, kF32, weight.rows, b.cols),
             shaped("gram", gram, kRead, kF32, b.cols, b.cols),
             shaped("squares", squares, kWrite, kF32, 1, weight.rows)},
            elements(weight)};
  }
};

// All are fp32 [1, outputs]. A row of zeros has no direction, and gets a gain of 1.
struct DoraGains {
  Tensor magnitudes, squares;
  Tensor excess;  // The gain minus 1.
  Tensor inverse_norms;

  Signature signature() {
    return {
        "dora_gains",
        {shaped("magnitudes", magnitudes, kRead, kF32, 1, magnitudes.cols),
         like("squares", squares, kRead, magnitudes), like("excess", excess, kWrite, magnitudes),
         like("inverse_norms", inverse_norms, kWrite, magnitudes)},
        elements(magnitudes)};
  }
};

// out[r, c] (+)= in[r, c] * (offset + scales[c]) + bias[c]. The types may differ.
struct ScaleColumns {
  Tensor in;
  Tensor scales;  // fp32 [1, cols]
  Tensor bias;    // Optional, [1, cols].
  Tensor out;
  float offset = 0;
  bool accumulate = false;

  Signature signature() {
    return {"scale_columns",
            {like("in", in, kRead, in), shaped("scales", scales, kRead, kF32, 1, in.cols),
             optional(shaped("bias", bias, kRead, bias.dtype, 1, in.cols)),
             shaped("out", out, written(accumulate), out.dtype, in.rows, in.cols)},
            elements(in)};
  }
};

// out[c] += scales[c] * the dot product of a's and b's column c. Each may be a slice of columns.
struct ColumnDots {
  Tensor a, b;
  Tensor scales, out;  // fp32 [1, cols]

  Signature signature() {
    return {"column_dots",
            {strided(like("a", a, kRead, a)), strided(like("b", b, kRead, a)),
             shaped("scales", scales, kRead, kF32, 1, a.cols),
             shaped("out", out, kUpdate, kF32, 1, a.cols)},
            elements(a)};
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher>
void launch(Launcher& launcher, const ops::AdaptedNorms& op) {
  const View b = op.b;
  const TypedView<float> weight_a = op.weight_a, gram = op.gram, squares = op.squares;
  const int inputs = op.weight.cols, rank = op.b.cols;
  const float scale = op.scale;
  for_each_row(launcher, op.weight.rows, inputs, {op.weight},
               [=] WEFT_DEVICE(auto team, int64_t r, auto weight) {
                 constexpr int N = decltype(weight)::kWidth;
                 const float own = team.sum(inputs / N, [&](int i) {
                   const auto w = weight.load(r, i * N);
                   return (w * w).sum();
                 });
                 const float added = team.sum(rank, [&](int i) {
                   float gram_b = 0;
                   for (int j = 0; j < rank; ++j) gram_b += gram(j, i) * b(r, j);
                   return scale * b(r, i) * (2 * weight_a(r, i) + scale * gram_b);
                 });
                 if (team.leads()) squares[r] = own + added;
               });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::DoraGains& op) {
  const TypedView<float> magnitudes = op.magnitudes, squares = op.squares;
  const TypedView<float> excess = op.excess, inverse_norms = op.inverse_norms;
  for_each_element(launcher, 1, op.squares.cols, [=] WEFT_DEVICE(int64_t, int64_t c) {
    const bool is_zero = squares[c] <= 0;
    inverse_norms[c] = is_zero ? 0 : 1 / sqrtf(squares[c]);
    excess[c] = is_zero ? 0 : magnitudes[c] * inverse_norms[c] - 1;
  });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::ScaleColumns& op) {
  const float offset = op.offset;
  const bool accumulate = op.accumulate;
  for_each_pack(launcher, op.in.rows, op.in.cols, {op.in, op.scales, op.bias, op.out},
                [=] WEFT_DEVICE(int64_t r, int64_t c, auto in, auto scales, auto bias, auto out) {
                  auto values = in.load(r, c) * (scales.load(0, c) += offset);
                  if (bias) values += bias.load(0, c);
                  if (accumulate) values += out.load(r, c);
                  out.store(r, c, values);
                });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::ColumnDots& op) {
  add_column_sums(launcher, op.a.rows, op.out, {op.a, op.b, op.scales},
                  [] WEFT_DEVICE(int64_t r, int64_t c, auto a, auto b, auto scales) {
                    return a.load(r, c) * b.load(r, c) * scales.load(0, c);
                  });
}

}  // namespace weft::kernels
