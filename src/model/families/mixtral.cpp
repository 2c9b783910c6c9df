// Mixtral: Mistral with a mixture of experts in every layer.

#include "model/config_readers.h"

namespace weft {

ModelConfig read_mixtral(const Settings& json) {
  const FamilyDefaults defaults{.kv_heads = 8, .max_positions = 131072, .eps = 1e-5, .theta = 1e6};
  ModelConfig config = read_llama_frame(json, defaults);
  StandardBlock block = read_llama_block(json, config, defaults);
  block.attention.window = read_window(json, 0);
  block.is_sparse = true;
  block.experts = read_experts(json, block.mlp.intermediate, true);
  block.experts.router.name = "block_sparse_moe.gate";
  block.experts.prefix = "block_sparse_moe.experts";
  block.experts.expert.names = {{"w1", "w3"}, "w2"};
  config.renamed_module = {"block_sparse_moe", "mlp"};
  config.add_layers(block, read_layer_count(json));
  return config;
}

}  // namespace weft
