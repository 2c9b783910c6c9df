#pragma once

#include "core/random.h"
#include "kernels/launch.h"
#include "ops/signature.h"

namespace weft::ops {

// out (+)= in / (1 - rate), or 0 where key.uniform(first + r * pitch + c) is below `rate`. So `in`
// can be a piece of a whole, and the same operation on a gradient is the backward.
struct Dropout {
  Tensor in, out;
  RandomKey key;
  float rate = 0;
  int64_t first = 0, pitch = 0;
  bool accumulate = false;

  Signature signature() {
    return {"dropout",
            {strided(like("in", in, kRead, in)), like("out", out, written(accumulate), in)},
            elements(in)};
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher>
void launch(Launcher& launcher, const ops::Dropout& op) {
  const RandomKey key = op.key;
  const float rate = op.rate, gain = 1 / (1 - op.rate);
  const int64_t first = op.first, pitch = op.pitch;
  const bool accumulate = op.accumulate;
  for_each_pack(launcher, op.in.rows, op.in.cols, {op.in, op.out},
                [=] WEFT_DEVICE(int64_t r, int64_t c, auto in, auto out) {
                  auto values = in.load(r, c);
                  for (int i = 0; i < decltype(in)::kWidth; ++i)
                    values[i] *= key.uniform(first + r * pitch + c + i) < rate ? 0 : gain;
                  if (accumulate) values += out.load(r, c);
                  out.store(r, c, values);
                });
}

}  // namespace weft::kernels
