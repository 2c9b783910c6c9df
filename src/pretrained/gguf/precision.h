#pragma once

// Which type each tensor of a GGUF file gets.

#include "pretrained/gguf/model.h"

namespace weft {

// `usual` is the type of most matrices. Under Q4_K and Q5_K, the ones that matter most get more
// bits, as in llama.cpp's Q4_K_M and Q5_K_M. The result has one for each of the model's tensors.
std::vector<GgufType> tensor_types(const GgufModel& model, GgufType usual);

// The value of general.file_type.
uint32_t file_type_of(GgufType usual);

}  // namespace weft
