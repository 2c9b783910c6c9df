// DeepSeek-V3 and GLM-4, whose mixtures are DeepSeek's.

#include <cmath>

#include "model/layers/latent_attention.h"
#include "pretrained/gguf/families.h"
#include "pretrained/gguf/layers.h"
#include "pretrained/gguf/rope.h"

namespace weft {
namespace {

// llama.cpp's DeepSeek leaves YaRN's magnitude at 1, and scales the scores in its place.
void add_latent_rope(GgufModel& model, const LatentAttention& a) {
  RopeConfig rope = a.rope;
  model.require(rope.scaling == "default" || rope.scaling == "yarn", "rope_type " + rope.scaling);
  if (rope.scaling == "yarn") {
    const double gain = std::sqrt(a.scale * std::sqrt(a.plain + rope.rotated_features()));
    model.require(rope.factor > 1 && is_same_factor(rope.magnitude, 1) && !is_same_factor(gain, 1),
                  "YaRN whose mscale and mscale_all_dim differ or are missing");
    model.set("rope.scaling.yarn_log_multiplier",
              static_cast<float>((gain - 1) / std::log(rope.factor)));
    rope.magnitude = static_cast<float>(yarn_magnitude(rope.factor, 1));
  }
  add_rope(model, rope);
}

// llama.cpp attends to the latent itself, as one KV head. It multiplies the queries by the keys'
// half of kv_b_proj, and the result by the values' half.
void add_latent_attention(const GgufLayer& layer, const LatentAttention& a) {
  GgufModel& model = layer.model;
  const int64_t rotated = a.rope.rotated_features(), layers = std::ssize(model.config.layers);
  model.require(!a.bias, "attention_bias");
  // It takes these for DeepSeek-V2-Lite and its like.
  const bool is_lite =
      layers == 26 || layers == 27 || (layers == 48 && model.config.vocab == 128256);
  model.require(a.q_rank == 0 || !is_lite,
                fmt::format("q_lora_rank in a model of {} layers", layers));
  // The latents' norms have 1e-6 here, and rms_norm_eps there. GLM-4.7-Flash's is 1e-5.
  model.require(model.config.final_norm.eps <= 1e-5F, "rms_norm_eps over 1e-5");

  layer.sizes.kv_heads = 1;
  model.set_count("attention.head_count", a.heads);
  model.set_count("attention.q_lora_rank", a.q_rank);
  model.set_count("attention.kv_lora_rank", a.kv_rank);
  model.set_count("attention.key_length", a.kv_rank + rotated);
  model.set_count("attention.value_length", a.kv_rank);
  model.set_count("attention.key_length_mla", a.plain + rotated);
  model.set_count("attention.value_length_mla", a.value_dim);
  add_latent_rope(model, a);

  const Indices queries = rotary_order(model, a.rope, a.heads, a.plain + rotated, a.plain);
  if (a.q_rank == 0) {
    layer.add_module("attn_q", "self_attn.q_proj", queries);
  } else {
    layer.add_module("attn_q_a", "self_attn.q_a_proj");
    layer.add_norm("attn_q_a_norm", "self_attn.q_a_layernorm");
    layer.add_module("attn_q_b", "self_attn.q_b_proj", queries);
  }
  layer.add_module("attn_kv_a_mqa", "self_attn.kv_a_proj_with_mqa",
                   rotary_order(model, a.rope, 1, a.kv_rank + rotated, a.kv_rank));
  layer.add_norm("attn_kv_a_norm", "self_attn.kv_a_layernorm");
  const GgufValues expand = layer.weight("self_attn.kv_b_proj.weight");
  const auto of_heads = [&](int64_t width, int64_t first) {
    return expand.outputs(runs_of(width, first, a.heads, a.plain + a.value_dim));
  };
  layer.add("attn_k_b.weight", of_heads(a.plain, 0).transposed_in(a.heads));
  layer.add("attn_v_b.weight",
            of_heads(a.value_dim, a.plain).reshaped({a.heads, a.value_dim, a.kv_rank}));
  layer.add_module("attn_output", "self_attn.o_proj");
}

template <class Mixer>
GgufModel of_deepseek_blocks(const ModelFiles& files, GgufArchitecture architecture,
                             void (*add_mixer)(const GgufLayer&, const Mixer&)) {
  architecture.has_leading_dense_layers = true;
  GgufModel model(files, std::move(architecture));
  model.require(model.config.sparse_layers() > 0, "dense layers in place of its experts");
  for (const GgufLayer& layer : model.layers()) {
    add_block<Mixer>(layer, add_mixer);
    const auto& block = layer.as<PreNormBlock<Mixer>>();
    if (!block.is_sparse) continue;
    model.set_count("expert_shared_count",
                    block.experts.shared->intermediate / block.experts.expert.intermediate);
  }
  return model;
}

GgufArchitecture dense_glm_architecture(const char* name) {
  return {.name = name,
          .has_biases = true,
          .heads_fill_width = true,
          .rotates_neighbours = true,
          .joins_gate_and_up = true};
}

}  // namespace

GgufModel as_deepseek2(const ModelFiles& files) {
  return of_deepseek_blocks(files, {.name = "deepseek2", .rotates_neighbours = true},
                            add_latent_attention);
}

GgufModel as_glm4moe(const ModelFiles& files) {
  return of_deepseek_blocks(
      files, {.name = "glm4moe", .mlp_norm = "post_attention_norm", .has_biases = true},
      add_attention);
}

GgufModel as_chatglm(const ModelFiles& files) {
  return of_standard_blocks(files, dense_glm_architecture("chatglm"));
}

GgufModel as_glm4(const ModelFiles& files) {
  GgufModel model(files, dense_glm_architecture("glm4"));
  for (const GgufLayer& layer : model.layers())
    add_sandwich_block(layer, layer.as<SandwichBlock>());
  return model;
}

}  // namespace weft
