// Nemotron-H. llama.cpp tells a layer's kind by which of its sizes are 0.

#include "model/families/nemotron_h.h"
#include "pretrained/gguf/families.h"
#include "pretrained/gguf/layers.h"

namespace weft {

GgufModel as_nemotron_h(const ModelFiles& files) {
  const bool has_experts = files.config.sparse_layers() > 0;
  GgufModel model(files, {.name = has_experts ? "nemotron_h_moe" : "nemotron_h",
                          .activation = ops::Nonlinearity::kRelu2,
                          .has_biases = !has_experts,
                          .has_sizes_by_layer = true});
  bool recurs = false;
  for (const GgufLayer& layer : model.layers()) {
    const auto& mixer = layer.as<NemotronBlock>().mixer;
    recurs |= std::holds_alternative<Mamba2>(mixer);
    layer.add_norm("attn_norm", "norm");
    // llama.cpp doesn't clamp the time step at time_step_min, for any of these models.
    if (const auto* mamba = std::get_if<Mamba2>(&mixer)) add_mamba(layer, *mamba);
    if (const auto* attention = std::get_if<AttentionSpec>(&mixer))
      add_attention(layer, *attention);
    if (const auto* mlp = std::get_if<MlpSpec>(&mixer)) add_mlp(layer, *mlp);
    if (const auto* experts = std::get_if<ExpertsSpec>(&mixer)) add_experts(layer, *experts);
  }
  model.require(recurs, "layer_types without mamba");
  return model;
}

}  // namespace weft
