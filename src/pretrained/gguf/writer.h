#pragma once

#include "formats/gguf.h"
#include "pretrained/model_files.h"

namespace weft {

// What weights are rounded to before they are written as `type`. Blocks are quantized from fp32.
DType dtype_before_writing(GgufType type);

// `type` is that of the large matrices. Refuses a model that llama.cpp would compute differently.
void write_gguf_model(const Path& file, const ModelFiles& files, const RegionSource& weights,
                      GgufType type);

}  // namespace weft
