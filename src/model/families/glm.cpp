// GLM-4 9B and GLM-Edge: Llama with a joined MLP, which rotates neighbours in half of each head.

#include "model/families/glm.h"

namespace weft {

StandardBlock read_glm_block(const Settings& json, ModelConfig& config) {
  const FamilyDefaults defaults{.kv_heads = 2,
                                .head_dim = 128,
                                .max_positions = 131072,
                                .eps = 1.5625e-7,
                                .pad_token = 151329,
                                .rotated_share = 0.5};
  config = read_llama_frame(json, defaults);
  StandardBlock block = read_llama_block(json, config, defaults);
  if (block.attention.rope) block.attention.rope->adjacent_pairs = true;
  block.attention.qkv_bias = json.flag("attention_bias", true);
  block.mlp.names.up = {"mlp.gate_up_proj"};
  block.mlp.joined = true;
  return block;
}

ModelConfig read_glm(const Settings& json) {
  ModelConfig config;
  const StandardBlock block = read_glm_block(json, config);
  config.add_layers(block, read_layer_count(json));
  return config;
}

}  // namespace weft
