#pragma once

#include "ops/gemm.h"

namespace weft::cpu {

// False only under `vendor_only`, when oneDNN lacks the case.
bool multiply(const ops::Gemm& gemm);

// Whether the processor multiplies bf16 faster than fp32, and whether it has Intel's AMX for that.
bool has_bf16_matmuls();
bool has_matrix_unit();

// Each takes one matmul. oneDNN has fp32 everywhere, and bf16 and int8 where the processor does.
bool onednn_has(ops::Number in);
void multiply_with_onednn(const ops::Gemm& gemm);

}  // namespace weft::cpu
