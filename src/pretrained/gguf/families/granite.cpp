// Granite 3 and 4.

#include <algorithm>

#include "pretrained/gguf/families.h"
#include "pretrained/gguf/layers.h"

namespace weft {
namespace {

void add_granite_attention(const GgufLayer& layer, const AttentionSpec& attention) {
  add_attention(layer, attention);
  layer.model.set("attention.scale", attention.scale);
  layer.model.set("rope.scaling.finetuned", attention.rope.has_value());  // Its switch for RoPE.
}

void add_granite_mamba(const GgufLayer& layer, const Mamba2& mamba) {
  layer.model.require(mamba.heads * mamba.head_dim == 2 * layer.model.config.width,
                      "mamba_expand but 2");
  add_mamba(layer, mamba);
}

}  // namespace

GgufModel as_granite(const ModelFiles& files) {
  const ModelConfig& config = files.config;
  const bool is_hybrid = std::ranges::any_of(
      config.layers, [](const LayerSpec& layer) { return layer.as<StandardBlock>() == nullptr; });
  GgufModel model(files, {.name = is_hybrid                    ? "granitehybrid"
                                  : config.sparse_layers() > 0 ? "granitemoe"
                                                               : "granite",
                          .has_biases = true,
                          .has_own_scale = true,
                          .rotates_neighbours = true,
                          .rope_tables = GgufArchitecture::RopeTables::kDivisors,
                          .has_sizes_by_layer = true});
  model.set("embedding_scale", config.embedding_scale);
  model.set("logit_scale", 1 / config.logit_scale);
  for (const GgufLayer& layer : model.layers()) {
    if (layer.is<StandardBlock>()) {
      add_block<AttentionSpec>(layer, add_granite_attention);
      model.set("residual_scale", layer.as<StandardBlock>().residual_scale);
    } else {
      add_block<Mamba2>(layer, add_granite_mamba);
    }
  }
  return model;
}

}  // namespace weft
