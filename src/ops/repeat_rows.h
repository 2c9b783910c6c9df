#pragma once

#include "kernels/launch.h"
#include "ops/signature.h"

namespace weft::ops {

// out[i] = in[i / k], where `out` has k rows for each of in's. A plain Combine is its backward.
struct RepeatRows {
  Tensor in;  // May be a slice of columns.
  Tensor out;

  Signature signature() {
    const int64_t k = out.rows / std::max<int64_t>(in.rows, 1);
    return {"repeat_rows",
            {strided(like("in", in, kRead, in)),
             shaped("out", out, kWrite, in.dtype, in.rows * k, in.cols)}};
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher>
void launch(Launcher& launcher, const ops::RepeatRows& op) {
  const int64_t k = op.out.rows / op.in.rows;
  for_each_pack(launcher, op.out.rows, op.out.cols, {op.in, op.out},
                [=] WEFT_DEVICE(int64_t r, int64_t c, auto in, auto out) {
                  out.store(r, c, in.load(r / k, c));
                });
}

}  // namespace weft::kernels
