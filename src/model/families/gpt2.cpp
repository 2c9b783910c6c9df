// GPT-2: learned positions, LayerNorm, biases everywhere, and an MLP without a gate.

#include <cmath>

#include "model/config_readers.h"

namespace weft {

ModelConfig read_gpt2(const Settings& json) {
  const auto key = [&](const char* own, const char* alias) {
    return json.has(alias) ? alias : own;
  };
  if (json.is_set("add_cross_attention")) json.reject("add_cross_attention", "which weft lacks");
  const int64_t layers = json.integer(key("n_layer", "num_hidden_layers"), 12, 1, kMostLayers);

  ModelConfig c;
  c.names = {.body = "transformer.",
             .embedding = "wte",
             .positions = "wpe",
             .blocks = "h",
             .final_norm = "ln_f"};
  c.transposed = true;
  c.vocab = json.size("vocab_size", 50257);
  c.width = json.size(key("n_embd", "hidden_size"), 768);
  c.position_rows = c.max_positions =
      json.size(key("n_positions", "max_position_embeddings"), 1024);
  c.final_norm = {ops::NormKind::kLayer,
                  static_cast<float>(json.number("layer_norm_epsilon", 1e-5))};
  c.tied = json.flag("tie_word_embeddings", true);
  c.init_stddev = static_cast<float>(json.number("initializer_range", 0.02));
  c.output_init_stddev = c.init_stddev / std::sqrt(2.0F * layers);

  const int64_t heads = json.size(key("n_head", "num_attention_heads"), 12);
  if (c.width % heads != 0) json.reject("n_head", "which doesn't divide n_embd");
  const int64_t head_dim = c.width / heads;
  const StandardBlock block{
      .norm = c.final_norm,
      .attention = {.heads = heads,
                    .kv_heads = heads,
                    .head_dim = head_dim,
                    .scale = static_cast<float>(
                        json.flag("scale_attn_weights", true) ? 1 / std::sqrt(head_dim) : 1),
                    .scales_by_layer = json.flag("scale_attn_by_inverse_layer_idx", false),
                    .qkv_bias = true,
                    .out_bias = true,
                    .names = {{"attn.c_attn"}, "attn.c_proj"}},
      .mlp = {.intermediate = json.size("n_inner", 4 * c.width),
              .activation = read_activation(json, "activation_function", "gelu_new"),
              .bias = true,
              .names = {{"mlp.c_fc"}, "mlp.c_proj"}},
      .attention_norm_name = "ln_1",
      .mlp_norm_name = "ln_2"};
  c.add_layers(block, layers);
  return c;
}

}  // namespace weft
