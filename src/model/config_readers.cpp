#include "model/config_readers.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

namespace weft {

ModelConfig read_llama_frame(const Settings& json, const FamilyDefaults& defaults) {
  ModelConfig c;
  c.vocab = json.size("vocab_size");
  c.width = json.size("hidden_size");
  c.max_positions = json.integer("max_position_embeddings", defaults.max_positions, 1, INT32_MAX);
  c.final_norm.eps = static_cast<float>(json.number("rms_norm_eps", defaults.eps));
  c.tied = json.flag("tie_word_embeddings", defaults.tied);
  c.init_stddev = c.output_init_stddev = static_cast<float>(json.number("initializer_range", 0.02));
  if (!json.is_null("pad_token_id")) c.untrained_row = defaults.pad_token;
  for (const int32_t id : json.integers("pad_token_id"))
    c.untrained_row = id < 0 ? id + c.vocab : id;
  return c;
}

int64_t read_layer_count(const Settings& json) {
  return json.integer("num_hidden_layers", {}, 1, kMostLayers);
}

ops::Nonlinearity read_activation(const Settings& json, const char* key, const char* fallback) {
  using enum ops::Nonlinearity;
  const std::string name = json.text(key, fallback);
  if (name == "silu" || name == "swish") return kSilu;
  if (name == "gelu_new" || name == "gelu_pytorch_tanh" || name == "gelu_fast") return kGeluTanh;
  if (name == "gelu") return kGelu;
  if (name == "relu") return kRelu;
  if (name == "relu2") return kRelu2;
  json.reject(key, "and weft implements silu, gelu, gelu_new, relu and relu2");
}

AttentionSpec read_heads(const Settings& json, const ModelConfig& config,
                         const FamilyDefaults& defaults) {
  AttentionSpec a;
  a.heads = json.integer("num_attention_heads", {}, 1, kMostHeads);
  const char* kv_heads = "num_key_value_heads";
  a.kv_heads =
      json.size(kv_heads, json.is_null(kv_heads) ? a.heads : defaults.kv_heads.value_or(a.heads));
  if (a.heads % a.kv_heads != 0) json.reject(kv_heads, "and should divide num_attention_heads");
  a.head_dim = json.size("head_dim", defaults.head_dim.value_or(config.width / a.heads));
  if (a.head_dim % 2 != 0 || a.head_dim == 0) {
    json.reject(
        "head_dim",
        fmt::format("so heads are {} wide, and rotary positions need an even width", a.head_dim));
  }
  a.scale = static_cast<float>(1 / std::sqrt(a.head_dim));
  return a;
}

StandardBlock read_llama_block(const Settings& json, const ModelConfig& config,
                               const FamilyDefaults& defaults) {
  StandardBlock block{.norm = config.final_norm,
                      .attention = read_heads(json, config, defaults),
                      .mlp = {json.size("intermediate_size"), read_activation(json)}};
  block.attention.rope = read_rope(json, block.attention.head_dim, config.max_positions,
                                   defaults.theta, defaults.rotated_share);
  return block;
}

float read_cap(const Settings& json, const char* key, double fallback) {
  return json.is_null(key) ? 0 : static_cast<float>(json.has(key) ? json.positive(key) : fallback);
}

int64_t read_window(const Settings& json, int64_t fallback) {
  return json.is_null("sliding_window") ? 0
                                        : json.integer("sliding_window", fallback, 0, INT32_MAX);
}

std::vector<bool> read_layer_types(const Settings& json, const std::string& other,
                                   const std::function<bool(int64_t)>& by_default) {
  std::vector<std::string> types = json.texts("layer_types");
  std::ranges::replace(types, std::string("attention"), std::string("full_attention"));
  std::ranges::replace(types, std::string("mamba"), std::string("linear_attention"));
  std::vector<bool> is_other(read_layer_count(json));
  const auto known = [&](const std::string& type) {
    return type == "full_attention" || type == other;
  };
  if (!types.empty() && (types.size() != is_other.size() || !std::ranges::all_of(types, known)))
    json.reject("layer_types",
                fmt::format("and should give full_attention or {} for each layer", other));
  for (int64_t i = 0; i < std::ssize(is_other); ++i)
    is_other[i] = types.empty() ? by_default(i) : types[i] == other;
  return is_other;
}

ExpertsSpec read_experts(const Settings& json, int64_t intermediate, bool normalize) {
  const int64_t count = json.integer(json.has("num_experts") ? "num_experts" : "num_local_experts",
                                     {}, 1, kMostExperts);
  ExpertsSpec spec;
  spec.router.routing = {count, json.integer("num_experts_per_tok", {}, 1, count),
                         json.number("router_aux_loss_coef", 0.001)};
  spec.router.normalize = normalize;
  spec.expert.intermediate = intermediate;
  spec.expert.activation = read_activation(json);
  return spec;
}

ExpertsSpec read_experts_with_gated_shared(const Settings& json, bool normalize) {
  ExpertsSpec spec = read_experts(json, json.size("moe_intermediate_size"), normalize);
  spec.shared = MlpSpec{.intermediate = json.size("shared_expert_intermediate_size"),
                        .activation = spec.expert.activation,
                        .names = MlpSpec::Names::under("mlp.shared_expert.")};
  spec.shared_gate = "mlp.shared_expert_gate";
  return spec;
}

bool is_sparse_qwen_layer(const Settings& json, int64_t layer) {
  return (layer + 1) % json.size("decoder_sparse_step", 1) == 0 &&
         std::ranges::count(json.integers("mlp_only_layers"), layer) == 0;
}

void add_qwen_layers(const Settings& json, StandardBlock block, bool (*slides)(int64_t, int64_t),
                     ModelConfig& config) {
  const int64_t window = json.flag("use_sliding_window", false) ? read_window(json, 4096) : 0;
  const int64_t boundary = json.integer("max_window_layers", 28, 0, INT32_MAX);
  const std::vector<bool> sliding =
      read_layer_types(json, "sliding_attention", [&](int64_t i) { return slides(i, boundary); });
  const bool has_experts = block.experts.router.routing.experts > 0;
  for (int32_t i = 0; i < std::ssize(sliding); ++i) {
    block.attention.window = sliding[i] ? window : 0;
    block.is_sparse = has_experts && is_sparse_qwen_layer(json, i);
    config.add_layers(block);
  }
}

}  // namespace weft
