#pragma once

// Several LoRA adapters serve one batch as a single adapter, which has all their ranks side by
// side. Each token then keeps only its own adapter's part of x Aᵀ.

#include "kernels/launch.h"
#include "ops/signature.h"

namespace weft::ops {

// Column c of `low_rank` belongs to adapter c / rank % count. This sets to zero the values that
// don't belong to their row's adapter.
struct KeepOwnRanks {
  int64_t count = 0, rank = 0;
  Tensor adapters;  // int32 [1, tokens]: -1 is none.
  Tensor sources;   // Optional, int32 [1, rows]: each row's token, if the rows are experts' copies.
  Tensor low_rank;  // [rows, a multiple of count * rank]

  Signature signature() {
    return {"keep_own_ranks",
            {indices("adapters", adapters, sources ? adapters.cols : low_rank.rows),
             optional(indices("sources", sources, low_rank.rows)),
             like("low_rank", low_rank, kUpdate, low_rank)},
            elements(low_rank)};
  }
};

}  // namespace weft::ops

namespace weft::kernels {

template <class Launcher>
void launch(Launcher& launcher, const ops::KeepOwnRanks& op) {
  const TypedView<int32_t> adapters = op.adapters, sources = op.sources;
  const View low_rank = op.low_rank;
  const int64_t count = op.count, rank = op.rank;
  for_each_element(launcher, op.low_rank.rows, op.low_rank.cols,
                   [=] WEFT_DEVICE(int64_t r, int64_t c) {
                     if (c / rank % count != adapters[sources ? sources[r] : r])
                       low_rank.put(r, c, 0.0F);
                   });
}

}  // namespace weft::kernels
