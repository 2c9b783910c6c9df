#pragma once

// NumPy's .npy files.

#include "core/files.h"

namespace weft {

// NumPy has no bf16, so that is widened to fp32.
void write_npy(const Path& path, const Tensor& host);

// Takes float32, float16 and int32 in C order. All dimensions but the last become the rows.
Tensor read_npy(const Path& path);

}  // namespace weft
