#pragma once

// What attention in training and in generation have in common.

#include "backends/cpu/overrides.h"

namespace weft::cpu {

// Each query head's sink. A head without one has -infinity.
Floats sinks_of(const Tensor& sinks, const ops::Heads& heads);

// One head's attention, on the calling thread. `k` and `v` have a row for each key that the first
// query sees before its own, and then one for each query. `lse` [queries, 1] is optional.
void attend(const ops::Heads& heads, const Tensor& queries, const Floats& k, const Floats& v,
            float sink, const Tensor& result, const Tensor& lse = {});

}  // namespace weft::cpu
