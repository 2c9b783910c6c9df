// Llama 1 to 3, and the many models of its shape, such as SmolLM2.

#include "model/config_readers.h"

namespace weft {

ModelConfig read_llama(const Settings& json) {
  const FamilyDefaults defaults{.max_positions = 2048};
  ModelConfig config = read_llama_frame(json, defaults);
  StandardBlock block = read_llama_block(json, config, defaults);
  block.attention.qkv_bias = block.attention.out_bias = json.flag("attention_bias", false);
  block.mlp.bias = json.flag("mlp_bias", false);
  config.add_layers(block, read_layer_count(json));
  return config;
}

}  // namespace weft
