#pragma once

// The keys and tensors of the layers that several families have.

#include "model/blocks.h"
#include "model/layers/mamba2.h"
#include "pretrained/gguf/model.h"

namespace weft {

void add_attention(const GgufLayer& layer, const AttentionSpec& attention);
void add_mlp(const GgufLayer& layer, const MlpSpec& mlp);
void add_experts(const GgufLayer& layer, const ExpertsSpec& experts);
void add_mamba(const GgufLayer& layer, const Mamba2& mamba);

// The keys that size a recurrent layer, which are Mamba's for DeltaNet too.
void set_recurrent_sizes(GgufModel& model, const ops::RecurrentHeads& heads, int64_t taps);
// llama.cpp stores -exp(A_log).
GgufValues decay_rates(const GgufValues& a_log);

// For a layer that is a PreNormBlock<Mixer>.
template <class Mixer>
void add_block(const GgufLayer& layer,
               const std::function<void(const GgufLayer&, const Mixer&)>& add_mixer) {
  const auto& block = layer.as<PreNormBlock<Mixer>>();
  layer.add_norm("attn_norm", block.attention_norm_name);
  add_mixer(layer, block.attention);
  layer.add_norm(layer.model.architecture.mlp_norm, block.mlp_norm_name);
  block.is_sparse ? add_experts(layer, block.experts) : add_mlp(layer, block.mlp);
}

void add_sandwich_block(const GgufLayer& layer, const SandwichBlock& block);

// A model whose layers are all StandardBlocks.
GgufModel of_standard_blocks(const ModelFiles& files, GgufArchitecture architecture);

}  // namespace weft
