// Gemma 3: Gemma 2 with norms on q and k in place of the cap, and five layers with a window to each
// without, which rotate at different rates.

#include "model/families/gemma2.h"

namespace weft {

ModelConfig read_gemma3_text(const Settings& json) {
  for (const char* key : {"use_bidirectional_attention", "attn_logit_softcapping"}) {
    if (json.is_set(key)) json.reject(key, "which weft lacks for this family");
  }
  ModelConfig config;
  SandwichBlock full = read_gemma_block(json, 131072, 1, config);
  full.attention.qk_norm = full.norm;
  SandwichBlock sliding = full;
  sliding.attention.window = read_window(json, 4096);
  const int64_t dim = full.attention.head_dim, positions = config.max_positions;
  full.attention.rope =
      read_rope_of_type(json, "full_attention", dim, positions, "rope_theta", 1e6);
  sliding.attention.rope =
      read_rope_of_type(json, "sliding_attention", dim, positions, "rope_local_base_freq", 1e4);

  const int64_t period = json.size("sliding_window_pattern", 6);
  const auto by_default = [&](int64_t layer) { return (layer + 1) % period != 0; };
  for (const bool slides : read_layer_types(json, "sliding_attention", by_default))
    config.add_layers(slides ? sliding : full);
  return config;
}

}  // namespace weft
