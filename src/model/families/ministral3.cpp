// Ministral 3: Mistral with YaRN, whose queries grow with their position as Llama 4's do.

#include "model/families/ministral3.h"

#include "model/config_readers.h"
#include "model/tape/shapes.h"
#include "model/tape/tensor_parallel.h"

namespace weft {

Layer GrowingAttention::build(const Builder& builder) const {
  const ops::Heads own = own_heads(builder);
  const Linear in(builder, input_projections(builder));
  const Rope rotate_q(builder, query_rope, {.query_heads = own.query_heads, .dim = head_dim});
  const Rope rotate_k(builder, rope.value_or(query_rope),
                      {.query_heads = own.kv_heads, .dim = head_dim});
  const DotProductAttention attend(builder, own);
  const Linear out = output_projection(builder);
  return [=](const Var& x) {
    const TapeScope scope(x.pass(), "attention");
    const auto [q, k, v] = split(in(gather_tokens(x)), {own.query_width(), own.kv_width()});
    const Var rotated_q = rotate_q(q);
    return sum_over_ranks(out(attend(rotated_q, rotate_k(k), v)));
  };
}

ModelConfig read_ministral3(const Settings& given) {
  const Settings json = given.with_defaults(R"({"rope_parameters": {"rope_type": "yarn",
      "rope_theta": 1e6, "factor": 16, "original_max_position_embeddings": 16384, "mscale": 1,
      "mscale_all_dim": 1, "llama_4_scaling_beta": 0.1}})");
  const FamilyDefaults defaults{
      .kv_heads = 8, .head_dim = 128, .max_positions = 262144, .eps = 1e-5, .pad_token = 11};
  ModelConfig config = read_llama_frame(json, defaults);
  StandardBlock block = read_llama_block(json, config, defaults);
  block.attention.window = read_window(json, 0);
  GrowingAttention attention{block.attention, block.attention.rope.value_or(RopeConfig())};
  attention.query_rope.growth =
      static_cast<float>(rope_parameters(json).number("llama_4_scaling_beta"));
  config.add_layers(block.with(attention), read_layer_count(json));
  return config;
}

}  // namespace weft
