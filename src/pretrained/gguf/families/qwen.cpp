// Qwen2 to Qwen3.5.

#include "model/families/qwen3_5_text.h"
#include "pretrained/gguf/families.h"
#include "pretrained/gguf/layers.h"

namespace weft {
namespace {

// Qwen3-Next's q, k, v and z are stored in a block for each key head, and llama.cpp has each whole.
void add_grouped_delta_net(const GgufLayer& layer, const GatedDeltaNet& net) {
  const int64_t keys = net.heads.key_dim, values = net.heads.group() * net.heads.value_dim;
  const auto part = [&](int64_t width, int64_t first) {
    return runs_of(width, first, net.heads.key_heads, 2 * keys + 2 * values);
  };
  layer.add_module("attn_qkv", "linear_attn.in_proj_qkvz",
                   concatenated({part(keys, 0), part(keys, keys), part(values, 2 * keys)}));
  layer.add_module("attn_gate", "linear_attn.in_proj_qkvz", part(values, 2 * keys + values));
  layer.add_module("ssm_ba", "linear_attn.in_proj_ba");
  layer.add_module("ssm_conv1d", "linear_attn.conv1d");
  layer.add("ssm_dt.bias", layer.weight("linear_attn.dt_bias"));
  layer.add("ssm_a", decay_rates(layer.weight("linear_attn.A_log")));
  layer.add_module("ssm_out", "linear_attn.out_proj");
}

// Transformers puts the value heads of a key head side by side. In llama.cpp's Qwen3.5, value head
// h reads key head h % key_heads.
void add_tiled_delta_net(const GgufLayer& layer, const GatedDeltaNet& net) {
  const ops::RecurrentHeads& h = net.heads;
  const auto tiled = [&](int64_t dim, int64_t first) {
    std::vector<Indices> tiles(h.group());
    for (int64_t i = 0; i < h.group(); ++i)
      tiles[i] = runs_of(dim, first + i * dim, h.key_heads, h.group() * dim);
    return concatenated(tiles);
  };
  const Indices heads = tiled(1, 0), values = tiled(h.value_dim, 0);
  const Indices qkv =
      concatenated({runs_of(2 * h.key_width()), tiled(h.value_dim, 2 * h.key_width())});
  layer.add_module("attn_qkv", "linear_attn.in_proj_qkv", qkv);
  layer.add_module("attn_gate", "linear_attn.in_proj_z", values);
  layer.add_module("ssm_beta", "linear_attn.in_proj_b", heads);
  layer.add_module("ssm_alpha", "linear_attn.in_proj_a", heads);
  layer.add_module("ssm_conv1d", "linear_attn.conv1d", qkv);
  layer.add("ssm_dt.bias", layer.weight("linear_attn.dt_bias").outputs(heads));
  layer.add("ssm_a", decay_rates(layer.weight("linear_attn.A_log")).outputs(heads));
  layer.add("ssm_out.weight", layer.weight("linear_attn.out_proj.weight").inputs(values));
}

void add_delta_net(const GgufLayer& layer, const GatedDeltaNet& net) {
  layer.model.require(net.heads.key_dim == net.heads.value_dim,
                      "linear_value_head_dim other than linear_key_head_dim");
  set_recurrent_sizes(layer.model, net.heads, net.taps);
  net.grouped_projections ? add_grouped_delta_net(layer, net) : add_tiled_delta_net(layer, net);
  layer.add_module("ssm_norm", "linear_attn.norm");  // The one norm whose gain is stored as it is.
}

// M-RoPE deals the pairs out to time, height and width in turn. A text has one position for all.
void add_attention_with_sections(const GgufLayer& layer, const GatedAttention& attention) {
  add_attention(layer, attention);
  const auto pairs = static_cast<int32_t>(attention.rope->rotated_features() / 2);
  layer.model.set("rope.dimension_sections",
                  std::vector{(pairs + 2) / 3, (pairs + 1) / 3, pairs / 3, 0});
}

GgufModel of_qwen_hybrid(
    const ModelFiles& files, const char* name,
    const std::function<void(const GgufLayer&, const GatedAttention&)>& add_full_attention) {
  GgufModel model(files, {.name = name, .mlp_norm = "post_attention_norm"});
  std::vector<bool> recurrent;
  for (const GgufLayer& layer : model.layers()) {
    recurrent.push_back(layer.is<PreNormBlock<GatedDeltaNet>>());
    recurrent.back() ? add_block<GatedDeltaNet>(layer, add_delta_net)
                     : add_block<GatedAttention>(layer, add_full_attention);
  }
  model.set_period("full_attention_interval", recurrent);
  return model;
}

// llama.cpp's mixtures have no room for a model whose layers are all dense.
GgufModel with_experts(GgufModel model) {
  model.require(model.config.sparse_layers() > 0, "dense layers in place of its experts");
  return model;
}

}  // namespace

GgufModel as_qwen2(const ModelFiles& files) {
  return of_standard_blocks(files, {.name = "qwen2", .has_biases = true, .heads_fill_width = true});
}

GgufModel as_qwen2moe(const ModelFiles& files) {
  return with_experts(of_standard_blocks(files, {.name = "qwen2moe",
                                                 .head = GgufArchitecture::Head::kAlwaysStored,
                                                 .has_biases = true,
                                                 .heads_fill_width = true,
                                                 .normalizes_softmax_routing = false}));
}

GgufModel as_qwen3(const ModelFiles& files) { return of_standard_blocks(files, {.name = "qwen3"}); }

GgufModel as_qwen3moe(const ModelFiles& files) {
  return with_experts(of_standard_blocks(
      files, {.name = "qwen3moe", .head = GgufArchitecture::Head::kAlwaysStored}));
}

GgufModel as_qwen3next(const ModelFiles& files) {
  return with_experts(of_qwen_hybrid(files, "qwen3next", add_attention));
}

GgufModel as_qwen35(const ModelFiles& files) {
  return of_qwen_hybrid(files, files.config.sparse_layers() > 0 ? "qwen35moe" : "qwen35",
                        add_attention_with_sections);
}

}  // namespace weft
