// Gemma 2: a norm on both sides of each sublayer, gains stored as w - 1, a window in every other
// layer, and soft caps on the scores and the logits.

#include "model/families/gemma2.h"

#include <cmath>

namespace weft {

SandwichBlock read_gemma_block(const Settings& json, int64_t max_positions, float weight_offset,
                               ModelConfig& config) {
  const FamilyDefaults defaults{
      .kv_heads = 4, .head_dim = 256, .max_positions = max_positions, .tied = true, .pad_token = 0};
  config = read_llama_frame(json, defaults);
  config.final_norm.weight_offset = weight_offset;
  config.embedding_scale = static_cast<float>(std::sqrt(config.width));
  config.logit_cap = read_cap(json, "final_logit_softcapping");
  if (!json.is_null("bos_token_id"))
    config.sequence_start = json.integer("bos_token_id", 2, 0, config.vocab - 1);

  SandwichBlock block{config.final_norm,
                      read_heads(json, config, defaults),
                      {json.size("intermediate_size"),
                       read_activation(json, "hidden_activation", "gelu_pytorch_tanh")}};
  block.attention.scale =
      static_cast<float>(1 / std::sqrt(json.positive("query_pre_attn_scalar", 256)));
  block.attention.qkv_bias = block.attention.out_bias = json.flag("attention_bias", false);
  return block;
}

ModelConfig read_gemma2(const Settings& json) {
  if (json.is_set("use_bidirectional_attention"))
    json.reject("use_bidirectional_attention", "which weft lacks");
  ModelConfig config;
  SandwichBlock block = read_gemma_block(json, 8192, 1, config);
  config.logit_cap = read_cap(json, "final_logit_softcapping", 30);
  block.attention.cap = read_cap(json, "attn_logit_softcapping", 50);
  block.attention.rope = read_rope(json, block.attention.head_dim, config.max_positions, 1e4);
  const auto by_default = [](int64_t layer) { return layer % 2 == 0; };
  for (const bool slides : read_layer_types(json, "sliding_attention", by_default)) {
    block.attention.window = slides ? read_window(json, 4096) : 0;
    config.add_layers(block);
  }
  return config;
}

}  // namespace weft
