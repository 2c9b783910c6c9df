// OLMo 3: OLMo 2 with a window in three layers of four. Only the others' positions are scaled.

#include "model/families/olmo2.h"

namespace weft {

ModelConfig read_olmo3(const Settings& json) {
  ModelConfig config;
  OlmoBlock block = read_olmo_block(json, config);
  const auto by_default = [](int64_t layer) { return (layer + 1) % 4 != 0; };
  for (const bool slides : read_layer_types(json, "sliding_attention", by_default)) {
    block.attention.window = slides ? read_window(json, 4096) : 0;
    block.attention.rope =
        read_rope_of_type(json, slides ? "sliding_attention" : "full_attention",
                          block.attention.head_dim, config.max_positions, "rope_theta", 5e5);
    config.add_layers(block);
  }
  return config;
}

}  // namespace weft
