#pragma once

#include "model/config.h"
#include "parallel/layout.h"

namespace weft {

// Divides the layers among a pipeline's chunks, so that each has about as much to multiply, with
// the head counted in the last. Chunk c has the layers [result[c], result[c + 1]).
std::vector<int64_t> chunk_bounds(const ModelConfig& config, const Layout& layout);

}  // namespace weft
