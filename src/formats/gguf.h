#pragma once

// llama.cpp's model files, version 3: typed metadata, a list of tensors, then their aligned data.

#include <functional>
#include <map>
#include <string>
#include <variant>
#include <vector>

#include "core/files.h"

namespace weft {

// With ggml's names and numbers.
enum class GgufType : uint8_t {
  kF32 = 0,
  kF16 = 1,
  kQ5_0 = 6,
  kQ5_1 = 7,
  kQ8_0 = 8,
  kQ4_K = 12,
  kQ5_K = 13,
  kQ6_K = 14,
  kBF16 = 30
};

using GgufValue = std::variant<uint32_t, float, bool, std::string, std::vector<int32_t>,
                               std::vector<float>, std::vector<bool>, std::vector<std::string>>;
using GgufMetadata = std::map<std::string, GgufValue>;

struct GgufTensor {
  std::string name;
  GgufType type;
  std::vector<int64_t> shape;  // Outermost first, as PyTorch has it.
  // Together they give its rows, in contiguous fp32. One is held at a time.
  std::vector<std::function<Tensor()>> parts;
};

// Atomic and synced. Refuses a value that its tensor's type can't hold.
void write_gguf(const Path& file, const GgufMetadata& metadata,
                const std::vector<GgufTensor>& tensors);

}  // namespace weft
