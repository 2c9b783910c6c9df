// Mistral: Llama with a sliding window in every layer.

#include "model/config_readers.h"

namespace weft {

ModelConfig read_mistral(const Settings& json) {
  if (json.has("layer_types")) json.reject("layer_types", "and a mistral model has one kind");
  const FamilyDefaults defaults{.kv_heads = 8, .max_positions = 131072};
  ModelConfig config = read_llama_frame(json, defaults);
  StandardBlock block = read_llama_block(json, config, defaults);
  block.attention.window = read_window(json, 4096);
  config.add_layers(block, read_layer_count(json));
  return config;
}

}  // namespace weft
