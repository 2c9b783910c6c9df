#pragma once

// What Muon needs beside matmuls and copies.

#include "kernels/launch.h"
#include "ops/signature.h"

namespace weft::ops {

// With g = grad_scale * grad: momentum = beta * momentum + (1 - beta) * g, and then
// direction = beta * momentum + (1 - beta) * g. It leaves grad zero for the next step.
struct Nesterov {
  float beta = 0, grad_scale = 1;
  Tensor grad, momentum;  // fp32 [1, n]
  Tensor direction;

  Signature signature() {
    return {"nesterov",
            {shaped("grad", grad, kUpdate, kF32, 1, grad.cols),
             like("momentum", momentum, kUpdate, grad),
             shaped("direction", direction, kWrite, direction.dtype, 1, grad.cols)},
            elements(grad)};
  }
};

// Divides a matrix by its Frobenius norm, or by `least` if that is more.
struct Normalize {
  Tensor matrix;
  float least = 0;

  Signature signature() {
    return {"normalize", {like("matrix", matrix, kUpdate, matrix)}, elements(matrix)};
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher>
void launch(Launcher& launcher, const ops::Nesterov& op) {
  const TypedView<float> grad = op.grad, momentum = op.momentum;
  const View direction = op.direction;
  const float beta = op.beta, share = (1 - op.beta) * op.grad_scale;
  for_each_element(launcher, 1, op.grad.cols, [=] WEFT_DEVICE(int64_t, int64_t i) {
    const float fresh = share * grad[i];
    momentum[i] = beta * momentum[i] + fresh;
    direction.put(0, i, beta * momentum[i] + fresh);
    grad[i] = 0;
  });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::Normalize& op) {
  const int rows = op.matrix.rows, cols = op.matrix.cols;
  const float least = op.least;
  float* squares = scratch<float>(launcher, rows + 1);  // Of each row.
  float* factor = squares + rows;
  for_each_row(launcher, rows, cols, {op.matrix},
               [=] WEFT_DEVICE(auto team, int64_t r, auto matrix) {
                 constexpr int N = decltype(matrix)::kWidth;
                 const float sum = team.sum(cols / N, [&](int i) {
                   const auto x = matrix.load(r, i * N);
                   return (x * x).sum();
                 });
                 if (team.leads()) squares[r] = sum;
               });
  for_each_row(launcher, 1, rows, [=] WEFT_DEVICE(auto team, int64_t) {
    const float norm = sqrtf(team.sum(rows, [&](int r) { return squares[r]; }));
    if (team.leads()) *factor = 1 / fmaxf(norm, least);
  });
  for_each_pack(launcher, rows, cols, {op.matrix},
                [=] WEFT_DEVICE(int64_t r, int64_t c, auto matrix) {
                  matrix.store(r, c, matrix.load(r, c) * *factor);
                });
}

}  // namespace weft::kernels
