// LFM2.

#include "model/families/lfm2.h"
#include "pretrained/gguf/families.h"
#include "pretrained/gguf/layers.h"

namespace weft {
namespace {

void add_gated_convolution(const GgufLayer& layer, const GatedConvolution& convolution) {
  layer.model.require(!convolution.bias, "conv_bias");
  layer.model.require(convolution.taps > 1, "conv_L_cache of 1");
  layer.model.set_count("shortconv.l_cache", convolution.taps);
  layer.add_module("shortconv.in_proj", "conv.in_proj");
  layer.add_module("shortconv.conv", "conv.conv");
  layer.add_module("shortconv.out_proj", "conv.out_proj");
}

}  // namespace

GgufModel as_lfm2(const ModelFiles& files) {
  GgufModel model(files, {.name = "lfm2",
                          .final_norm = "token_embd_norm",
                          .heads_fill_width = true,
                          .has_sizes_by_layer = true});
  bool convolves = false;
  for (const GgufLayer& layer : model.layers()) {
    convolves |= !layer.is<StandardBlock>();
    layer.is<StandardBlock>() ? add_block<AttentionSpec>(layer, add_attention)
                              : add_block<GatedConvolution>(layer, add_gated_convolution);
  }
  model.require(convolves, "layer_types without conv");
  return model;
}

}  // namespace weft
