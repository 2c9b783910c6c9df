#include "backends/cuda/gemm_batch.h"

#include <cublas_v2.h>

#include <algorithm>

#include "core/error.h"

namespace weft::cuda {
namespace {

using enum ops::Number;

void require(cublasStatus_t status, std::string_view doing) {
  if (status != CUBLAS_STATUS_SUCCESS)
    fail("cuBLAS failed while {}: {}.", doing, cublasGetStatusString(status));
}

cudaDataType type_of(ops::Number number) {
  constexpr cudaDataType kTypes[] = {CUDA_R_8I,  CUDA_R_32I, CUDA_R_16F, CUDA_R_16BF,
                                     CUDA_R_32F, CUDA_R_64F, CUDA_C_32F, CUDA_C_64F};
  return kTypes[static_cast<int>(number)];
}

cublasOperation_t operation_of(const ops::Operand& x) {
  if (!x.transposed) return CUBLAS_OP_N;
  return x.conjugated ? CUBLAS_OP_C : CUBLAS_OP_T;
}

cublasComputeType_t arithmetic_for(ops::Number out) {
  if (out == kI32) return CUBLAS_COMPUTE_32I;
  return out == kF64 || out == kC64 ? CUBLAS_COMPUTE_64F : CUBLAS_COMPUTE_32F;
}

// alpha or beta in the type of the arithmetic. A real one is the first half of a complex one.
union alignas(16) Scalar {
  Scalar(ops::Complex<double> value, cublasComputeType_t arithmetic) : in_fp64(value) {
    if (arithmetic == CUBLAS_COMPUTE_32I) whole = static_cast<int32_t>(value.re);
    if (arithmetic == CUBLAS_COMPUTE_32F)
      in_fp32 = {static_cast<float>(value.re), static_cast<float>(value.im)};
  }

  ops::Complex<double> in_fp64;
  ops::Complex<float> in_fp32;
  int32_t whole;
};

// cuBLAS gives a matmul at least a block of threads, most of which would have nothing to do.
bool is_tiny(const ops::Gemm& g) {
  return g.in == kBF16 && g.count > 1 && g.k > 0 && (g.m | g.n | g.k) % 8 == 0 &&
         std::max({g.m, g.n, g.k}) < 64 && g.alignment() >= 16;
}

}  // namespace

GemmBatch::GemmBatch(Device& device) : device_(device) {
  require(cublasCreate(&handle_), "starting");
  require(cublasSetStream(handle_, device.stream()), "starting");
  require(cublasSetMathMode(handle_, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION), "starting");
}

GemmBatch::~GemmBatch() { cublasDestroy(handle_); }

// cuBLAS is column-major, so it sees each matrix transposed, and is asked for Cᵀ = Bᵀ Aᵀ.
bool GemmBatch::call_cublas(const ops::Gemm& g) {
  const cublasComputeType_t arithmetic = arithmetic_for(g.out);
  const Scalar alpha(g.alpha, arithmetic), beta(g.beta, arithmetic);
  const cudaDataType in = type_of(g.in), out = type_of(g.out);
  const cublasOperation_t first = operation_of(g.b), second = operation_of(g.a);
  const cublasStatus_t status =
      g.c.list != nullptr
          ? cublasGemmBatchedEx_64(handle_, first, second, g.n, g.m, g.k, &alpha, g.b.list, in,
                                   g.b.ld, g.a.list, in, g.a.ld, &beta, g.c.list, out, g.c.ld,
                                   g.count, arithmetic, CUBLAS_GEMM_DEFAULT)
          : cublasGemmStridedBatchedEx_64(handle_, first, second, g.n, g.m, g.k, &alpha, g.b.first,
                                          in, g.b.ld, g.b.stride, g.a.first, in, g.a.ld, g.a.stride,
                                          &beta, g.c.first, out, g.c.ld, g.c.stride, g.count,
                                          arithmetic, CUBLAS_GEMM_DEFAULT);
  if (status == CUBLAS_STATUS_NOT_SUPPORTED) return false;
  require(status, "multiplying");
  return true;
}

bool GemmBatch::try_cublas(const ops::Gemm& g) {
  // cuBLAS can't see the addresses in a list, and assumes that they are aligned. int8 must be.
  if (g.k == 0 || (g.c.list != nullptr && g.alignment() < 16)) return false;
  if (g.in != kI8) return call_cublas(g);
  // Its own scaling of int8 sums neither rounds nor saturates as ours is defined to.
  ops::Gemm sums = g;
  sums.out = kI32;
  sums.alpha = {1, 0};
  if (!g.sums_fit_in_c() || g.alignment() < 4 || !call_cublas(sums)) return false;
  if (g.out != kI32 || !g.alpha.is(1)) finish_in_place(device_, g);
  return true;
}

bool GemmBatch::multiply(const ops::Gemm& gemm) {
  if (gemm.vendor_only) return call_cublas(gemm);
  if (is_tiny(gemm)) {
    multiply_by_warps(device_, gemm);
  } else if (!try_cublas(gemm)) {
    multiply_tiled(device_, gemm);
  }
  check(cudaGetLastError(), "starting gemm_batch");
  return true;
}

}  // namespace weft::cuda
