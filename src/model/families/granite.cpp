// Granite 3: Llama with multipliers on the embedding, the scores, the residual updates and the
// logits.

#include "model/families/granite.h"

namespace weft {

StandardBlock read_granite_block(const Settings& json, ModelConfig& config) {
  const auto multiplier = [&](const char* key) {
    return static_cast<float>(json.positive(key, 1));
  };
  const FamilyDefaults defaults{.max_positions = 2048};
  config = read_llama_frame(json, defaults);
  config.embedding_scale = multiplier("embedding_multiplier");
  config.logit_scale = 1 / multiplier("logits_scaling");
  StandardBlock block = read_llama_block(json, config, defaults);
  block.attention.qkv_bias = block.attention.out_bias = json.flag("attention_bias", false);
  block.attention.scale = multiplier("attention_multiplier");
  block.residual_scale = multiplier("residual_multiplier");
  return block;
}

ModelConfig read_granite(const Settings& json) {
  ModelConfig config;
  StandardBlock block = read_granite_block(json, config);
  block.mlp.bias = json.flag("mlp_bias", false);
  config.add_layers(block, read_layer_count(json));
  return config;
}

}  // namespace weft
