#pragma once

#include "pretrained/gguf/model.h"

namespace weft {

// What weights are rounded to before they are written as `type`. Blocks are quantized from fp32.
DType dtype_before_writing(GgufType type);

// Refuses a model that llama.cpp would compute differently.
GgufModel as_llama_cpp_has_it(const ModelFiles& files);

// `type` is that of the large matrices.
void write_gguf_model(const Path& file, const ModelFiles& files, const RegionSource& weights,
                      GgufType type);

// The adapter alone, for llama.cpp's --lora. Refuses one that it would apply differently.
void write_gguf_adapter(const Path& file, const ModelFiles& files, const RegionSource& weights,
                        GgufType type);

}  // namespace weft
