// GLM-4-0414 and GLM-Z1: GLM with a norm behind each sublayer too.

#include "model/families/glm.h"

namespace weft {

ModelConfig read_glm4(const Settings& json) {
  ModelConfig config;
  const StandardBlock glm = read_glm_block(json, config);
  const SandwichBlock block{glm.norm,
                            glm.attention,
                            glm.mlp,
                            {"input_layernorm", "post_self_attn_layernorm",
                             "post_attention_layernorm", "post_mlp_layernorm"}};
  config.add_layers(block, read_layer_count(json));
  return config;
}

}  // namespace weft
