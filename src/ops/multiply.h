#pragma once

#include "kernels/launch.h"
#include "ops/signature.h"

namespace weft::ops {

// out = a * b, element by element. Each may be a slice of columns.
struct Multiply {
  Tensor a, b, out;

  Signature signature() {
    return {"multiply",
            {strided(like("a", a, kRead, a)), strided(like("b", b, kRead, a)),
             strided(like("out", out, kWrite, a))},
            elements(out)};
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher>
void launch(Launcher& launcher, const ops::Multiply& op) {
  for_each_pack(launcher, op.out.rows, op.out.cols, {op.a, op.b, op.out},
                [] WEFT_DEVICE(int64_t r, int64_t c, auto a, auto b, auto out) {
                  out.store(r, c, a.load(r, c) * b.load(r, c));
                });
}

}  // namespace weft::kernels
