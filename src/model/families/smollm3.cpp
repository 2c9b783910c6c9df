// SmolLM3: Llama in which every fourth layer has no positions.

#include "model/config_readers.h"

namespace weft {

ModelConfig read_smollm3(const Settings& json) {
  const FamilyDefaults defaults{.kv_heads = 4, .theta = 2e6, .tied = true, .pad_token = 128004};
  ModelConfig config = read_llama_frame(json, defaults);
  StandardBlock usual = read_llama_block(json, config, defaults);
  usual.attention.qkv_bias = usual.attention.out_bias = json.flag("attention_bias", false);
  usual.mlp.bias = json.flag("mlp_bias", false);

  const std::vector<int32_t> listed =
      json.integers("no_rope_layers");  // 1 means that RoPE is used.
  if (json.has("no_rope_layers") && std::ssize(listed) < read_layer_count(json))
    json.reject("no_rope_layers", "and should give 0 or 1 for each layer");
  const int64_t period = json.size("no_rope_layer_interval", 4);
  const auto rotates = [&](int64_t i) {
    return listed.empty() ? (i + 1) % period != 0 : listed[i] != 0;
  };
  const std::vector<bool> sliding = read_layer_types(json, "sliding_attention", [&](int64_t i) {
    return json.flag("use_sliding_window", false) && !rotates(i);
  });
  for (int64_t i = 0; i < std::ssize(sliding); ++i) {
    StandardBlock block = usual;
    if (!rotates(i)) block.attention.rope.reset();
    if (sliding[i]) block.attention.window = read_window(json, 0);
    config.add_layers(block);
  }
  return config;
}

}  // namespace weft
