#pragma once

#include <cudaTypedefs.h>

#include "backends/cuda/device.h"

namespace weft::cuda::hopper {

// Boxes of `box_rows` × 128 bytes. What lies outside the tensor reads as zeros, and isn't written.
// Two fp8 values count as one. With `stacked`, it is so many matrices, one below the other.
inline CUtensorMap map_of(const Tensor& tensor, uint32_t box_rows, int64_t stacked = 0) {
  static const auto encode = [] {
    void* function = nullptr;
#if CUDART_VERSION >= 12050
    const cudaError_t found = cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function,
                                                               12000, cudaEnableDefault);
#else
    const cudaError_t found =
        cudaGetDriverEntryPoint("cuTensorMapEncodeTiled", &function, cudaEnableDefault);
#endif
    check(found, "finding the driver's tensor maps");
    return reinterpret_cast<PFN_cuTensorMapEncodeTiled_v12000>(function);
  }();
  CUtensorMap map{};
  if (!tensor) return map;
  const bool is_fp32 = tensor.dtype == DType::kF32;
  const cuuint32_t unit = is_fp32 ? 4 : 2;
  const cuuint64_t rows = tensor.rows / std::max<int64_t>(stacked, 1);
  const cuuint64_t sizes[] = {static_cast<cuuint64_t>(tensor.cols * size_of(tensor.dtype) / unit),
                              rows, static_cast<cuuint64_t>(stacked)};
  const cuuint64_t pitch = size_of(tensor.dtype) * tensor.stride, pitches[] = {pitch, rows * pitch};
  const cuuint32_t box[] = {128 / unit, box_rows, 1}, steps[] = {1, 1, 1};
  const CUresult status =
      encode(&map, is_fp32 ? CU_TENSOR_MAP_DATA_TYPE_FLOAT32 : CU_TENSOR_MAP_DATA_TYPE_BFLOAT16,
             stacked > 0 ? 3 : 2, tensor.data(), sizes, pitches, box, steps,
             CU_TENSOR_MAP_INTERLEAVE_NONE, CU_TENSOR_MAP_SWIZZLE_128B,
             CU_TENSOR_MAP_L2_PROMOTION_L2_256B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  check(status == CUDA_SUCCESS ? cudaSuccess : cudaErrorInvalidValue, "describing a matrix");
  return map;
}

}  // namespace weft::cuda::hopper
