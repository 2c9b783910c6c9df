#pragma once

#include "ops/packed_weight.h"

namespace weft::cpu {

// out = the weight's rows from `first` on, in fp32 or bf16. It runs on the calling thread.
void unpack_rows(const ops::PackedWeight& weight, int64_t first, const Tensor& out);

}  // namespace weft::cpu
