#pragma once

// Learned factors, each for an equal run of columns: a head's, or a whole row's.

#include "kernels/launch.h"
#include "ops/signature.h"

namespace weft::ops {

// out[r, c] = (in[r, c] + addend[r, c]) * factors[c / run]. They may be the same, and may be slices
// of columns. It is its own backward.
struct Scale {
  Tensor in;
  Tensor factors;  // fp32 [1, in.cols / run]
  Tensor out;
  Tensor addend;  // Optional.

  Signature signature() {
    require(factors.cols > 0 && in.cols % factors.cols == 0, "scale: the runs should be equal");
    return {
        "scale",
        {strided(like("in", in, kRead, in)), optional(strided(like("addend", addend, kRead, in))),
         shaped("factors", factors, kRead, kF32, 1, factors.cols),
         strided(like("out", out, kWrite, in))},
        elements(in)};
  }
};

// Adds to the gradient of Scale's factors.
struct ScaleGradient {
  Tensor in, grad_out, grad_factors;

  Signature signature() {
    return {"scale_gradient",
            {strided(like("in", in, kRead, in)), strided(like("grad_out", grad_out, kRead, in)),
             shaped("grad_factors", grad_factors, kUpdate, kF32, 1, grad_factors.cols)},
            elements(in)};
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher>
void launch(Launcher& launcher, const ops::Scale& op) {
  const TypedView<float> factors = op.factors;
  const int run = op.in.cols / op.factors.cols;
  for_each_pack(launcher, op.in.rows, op.in.cols, {op.in, op.addend, op.out},
                [=] WEFT_DEVICE(int64_t r, int64_t col, auto in, auto addend, auto out) {
                  constexpr int N = decltype(in)::kWidth;
                  const int c = col;
                  Floats<N> x = in.load(r, c);
                  if (addend) x += addend.load(r, c);
                  if (run % N == 0) return out.store(r, c, x * factors[c / run]);
                  for (int i = 0; i < N; ++i) x[i] *= factors[(c + i) / run];
                  out.store(r, c, x);
                });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::ScaleGradient& op) {
  const View in = op.in, grad_out = op.grad_out;
  const int64_t run = op.in.cols / op.grad_factors.cols;
  add_column_sums(launcher, op.in.rows, op.grad_factors, [=] WEFT_DEVICE(int64_t r, int64_t i) {
    float sum = 0;
    for (int64_t c = i * run; c < (i + 1) * run; ++c) sum += in(r, c) * grad_out(r, c);
    return sum;
  });
}

}  // namespace weft::kernels
