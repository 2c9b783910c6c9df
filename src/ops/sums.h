#pragma once

// Operations that add up values.

#include "kernels/launch.h"
#include "ops/signature.h"

namespace weft::ops {

// out[c] += the sum of in's column c. With `groups`, each run of rows has its own row of `out`.
struct ColumnSum {
  Tensor in;
  Tensor out;     // fp32 [1, in.cols], or [count, in.cols]
  Tensor groups;  // Optional, as in Matmul: int32 [1, count + 1].

  Signature signature() {
    return {"column_sum",
            {like("in", in, kRead, in), optional(indices("groups", groups, groups.cols)),
             shaped("out", out, kUpdate, kF32, groups ? groups.cols - 1 : 1, in.cols)},
            elements(in)};
  }
};

// out += the sum of in's values, or of their squares.
struct Sum {
  Tensor in;   // fp32 [1, n]
  Tensor out;  // fp32 [1, 1]
  bool squares = false;

  Signature signature() {
    return {"sum",
            {shaped("in", in, kRead, kF32, 1, in.cols), shaped("out", out, kUpdate, kF32, 1, 1)},
            elements(in)};
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher>
void launch(Launcher& launcher, const ops::ColumnSum& op) {
  if (!op.groups) {
    return add_column_sums(launcher, op.in.rows, op.out, {op.in},
                           [] WEFT_DEVICE(int64_t r, int64_t c, auto in) { return in.load(r, c); });
  }
  const TypedView<int32_t> starts = op.groups;
  for_each_pack(launcher, op.out.rows, op.out.cols, {op.in, op.out},
                [=] WEFT_DEVICE(int64_t group, int64_t c, auto in, auto out) {
                  typename decltype(in)::Pack sums = {};
                  for (int r = starts[group]; r < starts[group + 1]; ++r) sums += in.load(r, c);
                  out.store(group, c, sums += out.load(group, c));
                });
}

// Pieces are summed side by side, and then one team joins them, so the order is fixed.
template <class Launcher>
void launch(Launcher& launcher, const ops::Sum& op) {
  constexpr int64_t kPiece = 1 << 16;
  const int64_t count = op.in.cols;
  const int pieces = ceil_div(count, kPiece);
  const bool squares = op.squares;
  float* total = op.out.data<float>();
  float* partial = pieces > 1 ? scratch<float>(launcher, pieces) : nullptr;
  for_each_row(launcher, pieces, std::min(count, kPiece), {op.in},
               [=] WEFT_DEVICE(auto team, int64_t piece, auto in) {
                 constexpr int N = decltype(in)::kWidth;
                 const int64_t first = piece * kPiece;
                 const int size = first + kPiece < count ? kPiece : count - first;
                 const float sum = team.sum(size / N, [&](int i) {
                   const auto x = in.load(0, first + i * N);
                   return squares ? (x * x).sum() : x.sum();
                 });
                 if (team.leads() && partial != nullptr) partial[piece] = sum;
                 if (team.leads() && partial == nullptr) *total += sum;
               });
  if (partial == nullptr) return;
  for_each_row(launcher, 1, pieces, [=] WEFT_DEVICE(auto team, int64_t) {
    const float sum = team.sum(pieces, [&](int i) { return partial[i]; });
    if (team.leads()) *total += sum;
  });
}

}  // namespace weft::kernels
