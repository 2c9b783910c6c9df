// Gemma 2, 3 and 4.

#include <cmath>

#include "model/gemma4_block.h"
#include "pretrained/gguf/families.h"
#include "pretrained/gguf/layers.h"
#include "pretrained/gguf/rope.h"

namespace weft {
namespace {

GgufArchitecture gemma_architecture(const char* name) {
  return {.name = name,
          .activation = ops::Nonlinearity::kGeluTanh,
          .has_own_scale = true,
          .windows = GgufArchitecture::Windows::kPeriodic};
}

// llama.cpp knows the 27B model, which scales its scores in another way, by its number of layers.
GgufModel of_gemma_blocks(const ModelFiles& files, GgufArchitecture architecture,
                          int64_t layers_of_27b) {
  GgufModel model(files, std::move(architecture));
  const ModelConfig& config = model.config;
  model.set("final_logit_softcapping", config.logit_cap);
  for (const GgufLayer& layer : model.layers()) {
    const auto& block = layer.as<SandwichBlock>();
    const AttentionSpec& a = block.attention;
    const int64_t scalar =
        std::ssize(config.layers) == layers_of_27b ? config.width / a.heads : a.head_dim;
    model.require(is_same_factor(a.scale, 1 / std::sqrt(scalar)),
                  fmt::format("query_pre_attn_scalar but {}", scalar));
    add_sandwich_block(layer, block);
  }
  return model;
}

void add_gemma4_block(const GgufLayer& layer, const Gemma4Block& block) {
  add_sandwich_block(layer, {block.norm, block.attention, block.mlp});
  layer.add("layer_output_scale.weight", layer.weight("layer_scalar"));
  if (block.experts) {
    add_experts(layer, *block.experts);
    layer.add("ffn_gate_inp.scale", layer.weight("router.scale"));
    layer.add_norm("post_ffw_norm_1", "post_feedforward_layernorm_1");
    layer.add_norm("pre_ffw_norm_2", "pre_feedforward_layernorm_2");
    layer.add_norm("post_ffw_norm_2", "post_feedforward_layernorm_2");
  }
  if (block.own_input) {
    layer.add_module("inp_gate", "per_layer_input_gate");
    layer.add_module("proj", "per_layer_projection");
    layer.add_norm("post_norm", "post_per_layer_input_norm");
  }
}

void add_per_layer_inputs(GgufModel& model) {
  const ModelConfig& config = model.config;
  model.set_count("embedding_length_per_layer_input",
                  config.prologue ? config.prologue->as<PerLayerInputs>()->width : 0);
  if (!config.prologue) return;
  const std::string& body = config.names.body;
  model.add("per_layer_token_embd.weight", model.weight(body + "embed_tokens_per_layer.weight"));
  model.add("per_layer_model_proj.weight",
            model.weight(body + "per_layer_model_projection.weight"));
  model.add_norm("per_layer_proj_norm", body + "per_layer_projection_norm");
}

}  // namespace

GgufModel as_gemma2(const ModelFiles& files) {
  GgufArchitecture architecture = gemma_architecture("gemma2");
  architecture.head = GgufArchitecture::Head::kAlwaysTied;
  GgufModel model = of_gemma_blocks(files, std::move(architecture), 46);
  model.require(files.config.logit_cap > 0, "logits without final_logit_softcapping");
  model.require(model.layers()[0].as<SandwichBlock>().attention.cap > 0,
                "attention without attn_logit_softcapping");
  return model;
}

GgufModel as_gemma3(const ModelFiles& files) {
  GgufArchitecture architecture = gemma_architecture("gemma3");
  architecture.windows_have_own_rope = true;
  return of_gemma_blocks(files, std::move(architecture), 62);
}

GgufModel as_gemma4(const ModelFiles& files) {
  GgufArchitecture architecture = gemma_architecture("gemma4");
  architecture.rope_tables = GgufArchitecture::RopeTables::kDivisors;
  architecture.windows = GgufArchitecture::Windows::kListed;
  architecture.windows_have_own_rope = architecture.joins_gate_and_up =
      architecture.has_sizes_by_layer = true;
  GgufModel model(files, std::move(architecture));
  model.set("final_logit_softcapping", files.config.logit_cap);
  add_per_layer_inputs(model);

  const std::vector<GgufLayer> layers = model.layers();
  int64_t with_own_kv = 0;
  for (const GgufLayer& layer : layers) {
    const auto& block = layer.as<Gemma4Block>();
    add_gemma4_block(layer, block);
    if (!block.attention.borrows) ++with_own_kv;
  }
  const int64_t borrowers = std::ssize(layers) - with_own_kv;
  model.set_count("attention.shared_kv_layers", borrowers);
  // In llama.cpp the lenders are always the last two layers that have k and v.
  model.require(borrowers == 0 || (with_own_kv >= 2 && layers[with_own_kv - 2].sizes.window > 0 &&
                                   layers[with_own_kv - 1].sizes.window == 0),
                "num_kv_shared_layers but after a sliding_attention and a full_attention layer");
  // The last layer is a full one, and those need this table even if nothing is scaled.
  const int64_t pairs = layers.back().as<Gemma4Block>().attention.head_dim / 2;
  model.add("rope_freqs.weight", GgufValues::of(std::vector<float>(pairs, 1)));
  return model;
}

}  // namespace weft
