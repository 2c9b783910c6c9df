// Gemma 4's encoder-free models, whose text model has no experts and no per-layer inputs.

#include "model/families.h"

namespace weft {

ModelConfig read_gemma4_unified_text(const Settings& json) {
  for (const char* key : {"hidden_size_per_layer_input", "enable_moe_block"}) {
    if (json.is_set(key)) json.reject(key, "which this family lacks");
  }
  return read_gemma4_text(json.with_defaults(R"({"hidden_size_per_layer_input": 0,
      "sliding_window": 1024, "max_position_embeddings": 262144})"));
}

}  // namespace weft
