#pragma once

// What GLM and Nemotron-H have taken from DeepSeek-V3.

#include "model/config_readers.h"
#include "model/layers/latent_attention.h"

namespace weft {

// These have DeepSeek-V3's defaults. Another family gives its own through with_defaults().
LatentAttention read_latent_attention(const Settings& json, int64_t max_positions);
// The router of the module `name`, which scores by sigmoids.
RouterSpec read_sigmoid_router(const Settings& json, const std::string& name);
ExpertsSpec read_deepseek_experts(const Settings& json);

// The first few have `block`'s MLP, and the rest have experts.
template <class Mixer>
void add_deepseek_layers(const Settings& json, PreNormBlock<Mixer> block, ModelConfig& config) {
  const int64_t layers = read_layer_count(json);
  const int64_t dense = std::min(layers, json.integer("first_k_dense_replace", 3, 0, INT32_MAX));
  config.add_layers(block, dense);
  block.experts = read_deepseek_experts(json);
  block.is_sparse = true;
  config.add_layers(block, layers - dense);
}

}  // namespace weft
