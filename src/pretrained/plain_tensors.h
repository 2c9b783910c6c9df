#pragma once

// The tensors of a model's files as floating-point values, whether or not they are quantized there.

#include "formats/safetensors.h"
#include "model/settings.h"
#include "weights/regions.h"

namespace weft {

// Values of a tensor, all of whose dimensions but the last count as rows. The rows are `step`
// apart.
struct Window {
  int64_t row = 0, col = 0;
  int64_t rows = 0, cols = 0;
  int64_t step = 1;
};

struct PlainTensor {
  StoredTensor stored;         // If it is quantized, its codes.
  std::vector<int64_t> shape;  // Of its values. Quantized matrices are always [outputs, inputs].
  // Both are set if it is quantized.
  Packing packing;
  FetchPacked packed;

  // The result may be a view of the file.
  Tensor read(const Window& window) const;
};

using PlainTensors = std::map<std::string, PlainTensor>;

PlainTensors as_plain(const TensorMap& stored);

// Each quantized tensor takes the place of its codes and scales. `quantization` is config.json's
// quantization_config, which may be empty.
PlainTensors dequantized(const TensorMap& stored, const Settings& quantization);

// How such files are likely to hold a linear layer, for a plan without them.
Packing likely_packing(const Settings& quantization, const std::string& module);

// Refuses a method of quantization, or a setting of one, that weft can't read.
void require_readable(const Settings& quantization);

// A view of rows 0, step, 2 step and so on.
inline Tensor every_nth_row(Tensor matrix, int64_t step) {
  matrix.rows = ceil_div(matrix.rows, step);
  matrix.stride *= step;
  return matrix;
}

}  // namespace weft
