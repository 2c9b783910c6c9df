// Gemma 4: Gemma 3 with plain gains and wider heads in the layers without a window. It may also
// have an embedding for each layer, last layers that borrow k and v, and experts beside its MLPs.

#include "model/families/gemma2.h"
#include "model/gemma4_block.h"

namespace weft {
namespace {

// Transformers 5 writes the full layers' sizes into per_layer_config. Google's files have a key for
// each.
void read_gemma4_heads(const Settings& json, int64_t layer, bool slides, Gemma4Attention& a) {
  a.values_are_keys = !slides && json.flag("attention_k_eq_v", false);
  const Settings all = json.section("per_layer_config");
  for (const std::string& key : all.keys()) {
    if (std::atoll(key.c_str()) != layer) continue;
    const Settings own = all.section(key);
    for (const std::string& name : own.keys()) {
      if (name != "head_dim" && name != "num_key_value_heads")
        own.reject(name, "which weft can't set for one layer");
    }
    a.head_dim = own.size("head_dim", a.head_dim);
    a.kv_heads = own.size("num_key_value_heads", a.kv_heads);
  }
  if (!json.has("per_layer_config") && !slides) {
    a.head_dim = json.size("global_head_dim", 512);
    if (a.values_are_keys) a.kv_heads = json.size("num_global_key_value_heads", a.kv_heads);
  }
  if (a.heads % a.kv_heads != 0 || a.head_dim % 2 != 0) {
    json.reject(json.has("per_layer_config") ? "per_layer_config" : "global_head_dim",
                fmt::format("so layer {} has {} KV heads of {}. They should divide the query "
                            "heads, and be of an even width",
                            layer, a.kv_heads, a.head_dim));
  }
}

ExpertsSpec read_gemma4_experts(const Settings& json, ops::Nonlinearity activation) {
  const int64_t count = json.integer("num_experts", {}, 1, kMostExperts);
  ExpertsSpec spec{.router = {.routing = {count, json.integer("top_k_experts", {}, 1, count)},
                              .normalize = true,
                              .name = "router.proj",
                              .expert_scales = "router.per_expert_scale"},
                   .prefix = "experts"};
  spec.expert.intermediate = json.size("moe_intermediate_size");
  spec.expert.activation = activation;
  return spec;
}

}  // namespace

ModelConfig read_gemma4_text(const Settings& given) {
  const Settings json = given.with_defaults(R"({"rope_parameters": {
      "full_attention": {"rope_type": "proportional", "partial_rotary_factor": 0.25}}})");
  // "vision" is only among an image's tokens.
  if (json.is_set("use_bidirectional_attention") &&
      json.text("use_bidirectional_attention") != "vision")
    json.reject("use_bidirectional_attention", "and weft's attention is causal");
  ModelConfig config;
  SandwichBlock usual = read_gemma_block(json, 131072, 0, config);
  usual.attention.qk_norm = usual.norm;
  usual.attention.scale = 1;
  config.expert_layout = ExpertLayout::kJoined;

  std::vector<bool> sliding =
      read_layer_types(json, "sliding_attention", [](int64_t i) { return (i + 1) % 6 != 0; });
  sliding.back() = false;
  const int64_t layers = std::ssize(sliding);
  const PerLayerInputs inputs{layers, json.integer("hidden_size_per_layer_input", 256, 0, 1 << 16),
                              usual.norm.eps};
  if (inputs.width > 0) config.set_prologue(inputs);

  // The last layers borrow from the last one of their kind before them.
  const int64_t first_borrower = layers - json.integer("num_kv_shared_layers", 0, 0, layers - 1);
  std::vector<Gemma4Block> blocks;
  std::optional<int64_t> lenders[2];
  for (int64_t i = 0; i < layers; ++i) {
    const bool slides = sliding[i];
    const std::string type = slides ? "sliding_attention" : "full_attention";
    Gemma4Block& block = blocks.emplace_back(Gemma4Block{usual.norm, {usual.attention}, usual.mlp});
    Gemma4Attention& a = block.attention;
    read_gemma4_heads(json, i, slides, a);
    a.window = slides ? read_window(json, 512) : 0;
    a.rope = read_rope_of_type(json, type, a.head_dim, config.max_positions, "rope_theta",
                               slides ? 1e4 : 1e6);
    if (json.flag("enable_moe_block", false))
      block.experts = read_gemma4_experts(json, usual.mlp.activation);
    if (inputs.width > 0) block.own_input = inputs.of_layer(i);

    std::optional<int64_t>& lender = lenders[slides ? 1 : 0];
    a.borrows = i >= first_borrower;
    if (!a.borrows) {
      lender = i;
      continue;
    }
    if (!lender || blocks[*lender].attention.head_dim != a.head_dim ||
        blocks[*lender].attention.kv_heads != a.kv_heads)
      json.reject("num_kv_shared_layers",
                  fmt::format("and no layer before those is like layer {}", i));
    a.shared = blocks[*lender].attention.shared = type;
    if (json.flag("use_double_wide_mlp", false)) block.mlp.intermediate *= 2;
  }
  for (const Gemma4Block& block : blocks) config.add_layers(block);
  return config;
}

}  // namespace weft
