#pragma once

// Operations that fill and move values. Each takes fp32 and bf16.

#include "core/random.h"
#include "kernels/launch.h"
#include "ops/signature.h"

namespace weft::ops {

struct Fill {
  Tensor out;
  float value = 0;

  Signature signature() { return {"fill", {like("out", out, kWrite, out)}}; }
};

// out[r, c] = stddev * key.normal(first + r * pitch + c), so that `out` can be a piece of a whole.
struct FillNormal {
  Tensor out;
  RandomKey key;
  float stddev = 1;
  int64_t first = 0, pitch = 0;

  Signature signature() { return {"fill_normal", {like("out", out, kWrite, out)}}; }
};

// out (+)= scale * in. The types may differ, and the two may be the same.
struct Copy {
  Tensor in, out;
  bool accumulate = false;
  float scale = 1;

  Signature signature() {
    return {"copy",
            {strided(like("in", in, kRead, in)),
             strided(shaped("out", out, written(accumulate), out.dtype, in.rows, in.cols))}};
  }
};

// out[i] (+)= table[index[i]]. An index outside the table stands for a row of zeros.
struct GatherRows {
  Tensor table;
  Tensor index;  // int32 [1, out.rows]
  Tensor out;
  bool accumulate = false;

  Signature signature() {
    return {"gather_rows",
            {shaped("table", table, kRead, out.dtype, table.rows, out.cols),
             indices("index", index, out.rows), like("out", out, written(accumulate), out)}};
  }
};

// table[index[i]] += in[i], for each index inside the table: GatherRows' backward.
struct ScatterRows {
  Tensor in;
  Tensor index;
  Tensor table;  // fp32

  Signature signature() {
    return {"scatter_rows",
            {like("in", in, kRead, in), indices("index", index, in.rows),
             shaped("table", table, kUpdate, kF32, table.rows, in.cols)},
            elements(in)};
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher>
void launch(Launcher& launcher, const ops::Fill& op) {
  for_each_pack(launcher, 1, op.out.size(), {op.out.flat()},
                [value = op.value] WEFT_DEVICE(int64_t, int64_t c, auto out) {
                  typename decltype(out)::Pack values = {};
                  out.store(0, c, values += value);
                });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::FillNormal& op) {
  const View out = op.out;
  const RandomKey key = op.key;
  const float stddev = op.stddev;
  const int64_t first = op.first, pitch = op.pitch;
  for_each_element(launcher, op.out.rows, op.out.cols, [=] WEFT_DEVICE(int64_t r, int64_t c) {
    out.put(r, c, stddev * key.normal(first + r * pitch + c));
  });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::Copy& op) {
  const bool accumulate = op.accumulate;
  const float scale = op.scale;
  for_each_pack(launcher, op.in.rows, op.in.cols, {op.in, op.out},
                [=] WEFT_DEVICE(int64_t r, int64_t c, auto in, auto out) {
                  auto values = in.load(r, c) * scale;
                  if (accumulate) values += out.load(r, c);
                  out.store(r, c, values);
                });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::GatherRows& op) {
  const TypedView<int32_t> index = op.index;
  const int64_t table_rows = op.table.rows;
  const bool accumulate = op.accumulate;
  for_each_pack(launcher, op.out.rows, op.out.cols, {op.table, op.out},
                [=] WEFT_DEVICE(int64_t r, int64_t c, auto table, auto out) {
                  typename decltype(out)::Pack values = {};
                  if (index[r] >= 0 && index[r] < table_rows) values = table.load(index[r], c);
                  if (accumulate) values += out.load(r, c);
                  out.store(r, c, values);
                });
}

// Each team owns some of the table's rows, and goes through the whole input in order. So repeated
// indices need no atomics, and are always added in the same order.
template <class Launcher>
void launch(Launcher& launcher, const ops::ScatterRows& op) {
  constexpr int kTeams = 128;
  const TypedView<int32_t> index = op.index;
  const int64_t rows = op.in.rows, table_rows = op.table.rows;
  const int cols = op.in.cols;
  for_each_row(launcher, kTeams, ceil_div(rows, kTeams) * cols, {op.in, op.table},
               [=] WEFT_DEVICE(auto team, int64_t owner, auto in, auto table) {
                 constexpr int N = decltype(in)::kWidth;
                 for (int64_t r = 0; r < rows; ++r) {
                   const int32_t target = index[r];
                   if (target < 0 || target % kTeams != owner || target >= table_rows) continue;
                   team.each(cols / N, [&](int i) {
                     table.store(target, i * N, table.load(target, i * N) += in.load(r, i * N));
                   });
                 }
               });
}

}  // namespace weft::kernels
