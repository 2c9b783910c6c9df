#pragma once

#include "weights/parameter.h"

namespace weft {

using Indices = std::vector<int64_t>;

// `count` runs of `length` indices. The first begins at `first`, and each `stride` after the last.
Indices runs_of(int64_t length, int64_t first = 0, int64_t count = 1, int64_t stride = 0);
Indices concatenated(const std::vector<Indices>& lists);

// How one tensor of a GGUF file is made from the model's weights. Nothing is read until it is
// written.
struct GgufValues {
  static GgufValues of(const Weight& weight);
  static GgufValues of(std::vector<float> vector);
  // With a new outermost dimension.
  static GgufValues stacked(const std::vector<GgufValues>& all);

  GgufValues in_fp32() const;
  GgufValues reshaped(std::vector<int64_t> new_shape) const;
  GgufValues mapped(const std::function<float(float)>& function) const;
  // These rows of a matrix, or these entries of a vector.
  GgufValues outputs(const Indices& chosen) const;
  // These columns of a matrix.
  GgufValues inputs(const Indices& chosen) const;
  // [blocks * rows, columns] -> [blocks, columns, rows]
  GgufValues transposed_in(int64_t blocks) const;

  std::vector<int64_t> shape;  // Outermost first, as PyTorch has it.
  bool stays_fp32 = false;     // Whatever the file's type.
  // Together they give the values in order, in contiguous fp32.
  std::vector<std::function<Tensor(const RegionSource&)>> parts;

  // Where a part comes from, so that an adapter's factors can be arranged in the same way.
  struct Origin {
    Weight weight;
    Indices outputs, inputs;   // Empty for all, in order.
    bool is_selection = true;  // Nothing else was done to it.
  };
  std::vector<Origin> origins;
};

}  // namespace weft
