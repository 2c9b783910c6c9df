// Phi-3 and Phi-4: Llama with its projections joined, and perhaps with LongRoPE on part of a head.

#include "model/config_readers.h"

namespace weft {

ModelConfig read_phi3(const Settings& given) {
  const Settings json = given.with_defaults(R"({"original_max_position_embeddings": 4096})");
  const FamilyDefaults defaults{
      .max_positions = 4096, .eps = 1e-5, .pad_token = 32000, .rotated_share = 1};
  ModelConfig config = read_llama_frame(json, defaults);
  StandardBlock block = read_llama_block(json, config, defaults);
  block.attention.window = read_window(json, 0);
  block.attention.names.qkv = {"self_attn.qkv_proj"};
  block.mlp.names.up = {"mlp.gate_up_proj"};
  block.mlp.joined = true;
  config.add_layers(block, read_layer_count(json));
  return config;
}

}  // namespace weft
