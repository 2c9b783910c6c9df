#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace weft::cuda {

// What the back end needs to know of a GPU's generation to choose its kernels.
struct Generation {
  int sm = 0;                 // The compute capability: 80 for an A100, 90 for an H100.
  int64_t shared_memory = 0;  // The most bytes that a block may have.

  bool has_fp8() const { return sm >= 89; }
  bool is_hopper() const { return sm == 90; }
  // Whether weft's tests have run on such a GPU.
  bool is_tested() const { return sm == 90; }
  // On sm_8x and sm_12x, cuDNN refuses a ragged batch before 9.18.1. Since then it wants a padded
  // logsumexp with one, and takes workspace as if every sequence were the longest.
  bool takes_ragged_attention() const { return sm / 10 == 9 || sm / 10 == 10; }
  // Whether cuDNN has a backward for some heads over 128.
  bool has_wide_attention_backward() const { return sm / 10 == 9 || sm / 10 == 10; }
};

// The GPU's own generation, or the one that WEFT_CUDA_ARCH tells the back end to act as.
Generation generation_of(const cudaDeviceProp& properties);

}  // namespace weft::cuda
