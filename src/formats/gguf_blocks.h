#pragma once

// ggml's quantized types, in which each run of a row is a block of codes with its scales.

#include <span>
#include <string>

#include "formats/gguf.h"

namespace weft {

struct GgufBlockFormat {
  int64_t values, bytes;  // Of a block.
  float largest;          // Beyond this, its fp16 scale might overflow.
  void (*quantize)(const float* values, void* block);
};

// Null for a plain type.
const GgufBlockFormat* block_format_of(GgufType type);

// `values` are whole blocks.
std::string to_blocks(std::span<const float> values, const GgufBlockFormat& format);

}  // namespace weft
