// Gemma 3: a norm on both sides of each sublayer, gains stored as w - 1, and five layers with a
// sliding window to each without, which rotate at different rates.

#include <cmath>

#include "model/config_readers.h"
#include "model/layers/norm.h"
#include "model/tape/arithmetic.h"

namespace weft {
namespace {

struct GemmaBlock {
  NormSpec norm;
  AttentionSpec attention;
  MlpSpec mlp;

  Layer build(const Builder& builder) const {
    const Norm before_attention(builder, "input_layernorm", norm);
    const Attention attend(builder, attention);
    const Norm after_attention(builder, "post_attention_layernorm", norm);
    const Norm before_mlp(builder, "pre_feedforward_layernorm", norm);
    const Mlp feed_forward(builder, mlp);
    const Norm after_mlp(builder, "post_feedforward_layernorm", norm);
    return [=](Var x) {  // x: [tokens, width]
      x = x + after_attention(attend(before_attention(x)));
      return x + after_mlp(feed_forward(before_mlp(x)));
    };
  }
  bool operator==(const GemmaBlock&) const = default;
};

}  // namespace

ModelConfig read_gemma3_text(const Settings& json) {
  for (const char* key :
       {"use_bidirectional_attention", "attn_logit_softcapping", "final_logit_softcapping"}) {
    if (json.is_set(key)) json.reject(key, "which weft lacks");
  }
  const FamilyDefaults defaults{
      .kv_heads = 4, .head_dim = 256, .max_positions = 131072, .tied = true, .pad_token = 0};
  ModelConfig config = read_llama_frame(json, defaults);
  config.final_norm.weight_offset = 1;
  config.embedding_scale = static_cast<float>(std::sqrt(config.width));
  if (!json.is_null("bos_token_id"))
    config.sequence_start = json.integer("bos_token_id", 2, 0, config.vocab - 1);

  GemmaBlock full{config.final_norm,
                  read_heads(json, config, defaults),
                  {json.size("intermediate_size"),
                   read_activation(json, "hidden_activation", "gelu_pytorch_tanh")}};
  full.attention.scale =
      static_cast<float>(1 / std::sqrt(json.positive("query_pre_attn_scalar", 256)));
  full.attention.qkv_bias = full.attention.out_bias = json.flag("attention_bias", false);
  full.attention.qk_norm = full.norm;
  GemmaBlock sliding = full;
  sliding.attention.window = read_window(json, 4096);

  // Transformers 4 has a key for each base, and its rope_scaling is for the full layers alone.
  const auto rope = [&](const char* type, const char* theta_key, double theta, bool is_scaled) {
    const Settings own = json.section("rope_parameters").section(type);
    const Settings scaling = is_scaled ? json.section("rope_scaling") : own;
    theta =
        scaling.positive("rope_theta", own.positive("rope_theta", json.positive(theta_key, theta)));
    return read_rope(json, scaling, full.attention.head_dim, config.max_positions, theta);
  };
  full.attention.rope = rope("full_attention", "rope_theta", 1e6, json.is_set("rope_scaling"));
  sliding.attention.rope = rope("sliding_attention", "rope_local_base_freq", 1e4, false);

  const int64_t period = json.size("sliding_window_pattern", 6);
  const auto by_default = [&](int64_t layer) { return (layer + 1) % period != 0; };
  for (const bool slides : read_layer_types(json, "sliding_attention", by_default))
    config.add_layers(slides ? sliding : full);
  return config;
}

}  // namespace weft
