// gpt-oss.

#include "core/log.h"
#include "pretrained/gguf/families.h"
#include "pretrained/gguf/layers.h"

namespace weft {
namespace {

// Every published gpt-oss has YaRN's `truncate` off, and llama.cpp runs them all with it on.
void add_attention_with_rounded_ramp(const GgufLayer& layer, AttentionSpec attention) {
  layer.model.require(attention.out_bias, "attention without attention_bias");
  if (attention.rope->ramp == RopeConfig::Ramp::kUnrounded) {
    attention.rope->ramp = RopeConfig::Ramp::kUsual;
    note_once(
        "warning: llama.cpp runs every gpt-oss as if YaRN's `truncate` were on, so its logits "
        "differ somewhat from those of Transformers and weft");
  }
  add_attention(layer, attention);
}

}  // namespace

GgufModel as_gpt_oss(const ModelFiles& files) {
  GgufModel model(files, {.name = "gpt-oss",
                          .activation = ops::Nonlinearity::kClampedSwiglu,
                          .mlp_norm = "post_attention_norm",
                          .head = GgufArchitecture::Head::kAlwaysStored,
                          .has_biases = true,
                          .windows = GgufArchitecture::Windows::kPeriodic});
  for (const GgufLayer& layer : model.layers())
    add_block<AttentionSpec>(layer, add_attention_with_rounded_ramp);
  return model;
}

}  // namespace weft
