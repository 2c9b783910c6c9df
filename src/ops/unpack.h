#pragma once

#include "kernels/launch.h"
#include "ops/packed_weight.h"

namespace weft::ops {

// out = the weight's values.
struct Unpack {
  PackedWeight weight;
  Tensor out;

  Signature signature() {
    Signature whole{"unpack", {}, elements(out)};
    weight.add_to(whole);
    whole.arguments.push_back(shaped("out", out, kWrite, out.dtype, weight.rows, weight.cols));
    return whole;
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher>
void launch(Launcher& launcher, const ops::Unpack& op) {
  const PackedWeightView weight(op.weight);
  for_each_pack(launcher, op.out.rows, op.out.cols, {op.out},
                [=] WEFT_DEVICE(int64_t r, int64_t c, auto out) {
                  out.store(r, c, weight.load<decltype(out)::kWidth>(r, c));
                });
}

}  // namespace weft::kernels
