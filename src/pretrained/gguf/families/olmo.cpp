// OLMo 2 and 3.

#include "model/families/olmo2.h"
#include "pretrained/gguf/families.h"
#include "pretrained/gguf/layers.h"

namespace weft {

GgufModel as_olmo2(const ModelFiles& files) {
  using enum GgufArchitecture::Windows;
  GgufModel model(files, {.name = "olmo2",
                          .head = GgufArchitecture::Head::kAlwaysStored,
                          .heads_fill_width = true,
                          .windows = files.config.family == "olmo3" ? kPeriodic : kNone,
                          .windows_have_own_rope = files.config.family == "olmo3"});
  const std::vector<GgufLayer> layers = model.layers();
  for (const GgufLayer& layer : layers) {
    const auto& block = layer.as<OlmoBlock>();
    model.require(block.attention.rope->theta == layers[0].as<OlmoBlock>().attention.rope->theta,
                  "rope_theta for each kind of layer");
    add_attention(layer, block.attention);
    layer.add_norm("post_attention_norm", "post_attention_layernorm");
    add_mlp(layer, block.mlp);
    layer.add_norm("post_ffw_norm", "post_feedforward_layernorm");
  }
  return model;
}

}  // namespace weft
