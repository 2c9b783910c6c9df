#pragma once

#include "backends/cuda/device.h"
#include "ops/gemm.h"

struct cublasContext;

namespace weft::cuda {

// gemm_batch: our kernel for many tiny bf16 matmuls, cuBLAS where it has the case, and otherwise
// our tiled kernel.
class GemmBatch {
 public:
  explicit GemmBatch(Device& device);
  GemmBatch(const GemmBatch&) = delete;
  GemmBatch& operator=(const GemmBatch&) = delete;
  ~GemmBatch();

  // False only under `vendor_only`, when cuBLAS lacks the case.
  bool multiply(const ops::Gemm& gemm);

 private:
  bool call_cublas(const ops::Gemm& gemm);
  bool try_cublas(const ops::Gemm& gemm);

  Device& device_;
  cublasContext* handle_ = nullptr;
};

// Needs bf16, sizes that are multiples of 8, and rows aligned to 16 bytes.
void multiply_by_warps(Device& device, const ops::Gemm& gemm);
void multiply_tiled(Device& device, const ops::Gemm& gemm);
// Scales the int32 sums of int8 matmuls that cuBLAS has left in C.
void finish_in_place(Device& device, const ops::Gemm& gemm);

}  // namespace weft::cuda
