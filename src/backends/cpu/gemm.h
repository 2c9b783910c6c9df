#pragma once

#include "ops/gemm.h"

namespace weft::cpu {

// False only under `vendor_only`, when oneDNN lacks the case.
bool multiply(const ops::Gemm& gemm);

// Each takes one matmul. oneDNN has fp32 everywhere, and bf16 and int8 where the processor does.
bool onednn_has(ops::Number in);
void multiply_with_onednn(const ops::Gemm& gemm);

}  // namespace weft::cpu
