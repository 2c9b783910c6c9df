// Mistral: Llama with a sliding window in every layer, or in those that layer_types names.

#include "model/config_readers.h"

namespace weft {

ModelConfig read_mistral(const Settings& json) {
  const FamilyDefaults defaults{.kv_heads = 8, .max_positions = 131072};
  ModelConfig config = read_llama_frame(json, defaults);
  StandardBlock block = read_llama_block(json, config, defaults);
  const int64_t window = read_window(json, 4096);
  for (const bool slides :
       read_layer_types(json, "sliding_attention", [](int64_t) { return true; })) {
    block.attention.window = slides ? window : 0;
    config.add_layers(block);
  }
  return config;
}

}  // namespace weft
