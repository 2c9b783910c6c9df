#pragma once

// Writes folders that Transformers and PEFT load.

#include "pretrained/model_files.h"

namespace weft {

// All that a checkpoint needs beside its trained weights: the configuration and the tokenizer, and
// a whole model's inheritance. They are the adapter's if `model` has one.
void write_description(const Path& folder, const ModelFiles& model, DType dtype);

// Replaces whatever model or adapter `folder` holds, at once. `seed` is for rounding to 16 bits.
void publish_model(const Path& folder, const ModelFiles& model, const RegionSource& weights,
                   DType dtype, uint64_t seed);

// The files in `folder` that publish_model() would replace.
std::vector<Path> model_files_in(const Path& folder);

}  // namespace weft
