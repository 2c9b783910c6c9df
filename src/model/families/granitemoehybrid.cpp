// Granite 4: Granite in which a layer may have Mamba-2 in place of attention, and experts beside
// its MLP.

#include "model/families/granite.h"
#include "model/layers/mamba2.h"

namespace weft {
namespace {

Mamba2 read_granite_mamba(const Settings& json, const ModelConfig& config) {
  const int64_t heads = json.size("mamba_n_heads", 128);
  const int64_t values = json.integer("mamba_expand", 2, 1, 64) * config.width;
  if (values % heads != 0)
    json.reject("mamba_n_heads", "and should divide mamba_expand × hidden_size");
  if (read_activation(json) != ops::Nonlinearity::kSilu)
    json.reject("hidden_act", "and weft's Mamba has silu");
  Mamba2 mamba{.prefix = "mamba.",
               .heads = heads,
               .head_dim = values / heads,
               .groups = json.size("mamba_n_groups", 1),
               .state_size = json.size("mamba_d_state", 256),
               .taps = json.integer("mamba_d_conv", 4, 1, ops::kMostTaps),
               .eps = config.final_norm.eps,
               .convolution_bias = json.flag("mamba_conv_bias", true),
               .projection_bias = json.flag("mamba_proj_bias", false)};
  if (heads % mamba.groups != 0) json.reject("mamba_n_groups", "and should divide mamba_n_heads");
  mamba.read_step_limits(json);
  return mamba;
}

}  // namespace

ModelConfig read_granitemoehybrid(const Settings& given) {
  const Settings json =
      given.with_defaults(R"({"num_local_experts": 8, "num_experts_per_tok": 2})");
  ModelConfig config;
  StandardBlock block = read_granite_block(json, config);
  config.expert_layout = ExpertLayout::kGranite;
  if (json.text("position_embedding_type", "") != "rope") block.attention.rope.reset();
  block.is_sparse = json.is_set("num_local_experts");
  if (block.is_sparse) block.experts = read_experts(json, block.mlp.intermediate, true);
  block.mlp.intermediate = json.size("shared_intermediate_size", 1024);
  block.mlp.names = {{"shared_mlp.input_linear"}, "shared_mlp.output_linear"};
  block.mlp.joined = true;
  block.experts.shared = block.mlp;
  block.experts.router.name = "block_sparse_moe.router.layer";
  config.renamed_module = {"router.layer", "router"};
  block.experts.prefix = "block_sparse_moe.experts";

  for (const bool recurs : read_layer_types(json, "linear_attention", [](int64_t) { return true; }))
    recurs ? config.add_layers(block.with(read_granite_mamba(json, config)))
           : config.add_layers(block);
  return config;
}

}  // namespace weft
