// Nemotron-H and Nemotron 3: each layer is one norm and one of Mamba-2, attention without
// positions, an MLP without a gate, or a mixture of such MLPs.

#include "model/families/nemotron_h.h"

#include <map>

#include "model/families/deepseek_v3.h"

namespace weft {
namespace {

Layer build_mixer(const Builder& builder, const auto& spec) { return spec.build(builder); }
Layer build_mixer(const Builder& builder, const MlpSpec& spec) { return Mlp(builder, spec); }
Layer build_mixer(const Builder& builder, const ExpertsSpec& spec) {
  return Experts(builder, spec);
}

// A letter for each layer: M for Mamba, * for attention, - for an MLP and E for experts.
std::string read_nemotron_pattern(const Settings& json) {
  static const std::map<std::string, char> kLetters = {
      {"linear_attention", 'M'}, {"mamba", 'M'}, {"full_attention", '*'},
      {"attention", '*'},        {"mlp", '-'},   {"moe", 'E'}};
  const char* key = json.has("layers_block_type") ? "layers_block_type" : "layer_types";
  std::string pattern;
  for (const std::string& type : json.texts(key))
    pattern += kLetters.contains(type) ? kLetters.at(type) : '?';
  if (!json.has(key)) pattern = json.text(key = "hybrid_override_pattern", "ME*-");
  if (pattern.empty() || std::ssize(pattern) > kMostLayers ||
      pattern.find_first_not_of("M*-E") != std::string::npos)
    json.reject(key, "and each layer should be mamba (M), attention (*), mlp (-) or moe (E)");
  return pattern;
}

Mamba2 read_nemotron_mamba(const Settings& json, float eps) {
  const auto key = [&](const char* own, const char* older) {
    return json.has(older) ? older : own;
  };
  if (read_activation(json, "mamba_hidden_act") != ops::Nonlinearity::kSilu)
    json.reject("mamba_hidden_act", "and weft's Mamba has silu");
  const int64_t heads = json.size("mamba_num_heads", 128);
  const int64_t groups = json.size(key("n_groups", "mamba_n_groups"), 8);
  if (heads % groups != 0) json.reject("n_groups", "and should divide mamba_num_heads");
  Mamba2 mamba{.prefix = "mixer.",
               .heads = heads,
               .head_dim = json.size("mamba_head_dim", 64),
               .groups = groups,
               .state_size = json.size("ssm_state_size", 128),
               .taps = json.integer(key("conv_kernel", "mamba_d_conv"), 4, 1, ops::kMostTaps),
               .norm_groups = groups,
               .eps = eps,
               .convolution_bias = json.flag(key("use_conv_bias", "mamba_conv_bias"), true),
               .projection_bias = json.flag("use_bias", false)};
  // Transformers 5.17 clamps at time_step_min, which in NVIDIA's code is only for the random start.
  mamba.read_step_limits(json);
  return mamba;
}

MlpSpec read_nemotron_mlp(const Settings& json, const std::string& prefix, const char* size_key,
                          int64_t size) {
  return {.intermediate = json.size(size_key, size),
          .activation = read_activation(json, "mlp_hidden_act", "relu2"),
          .bias = json.flag("mlp_bias", false),
          .names = {{prefix + "up_proj"}, prefix + "down_proj"}};
}

ExpertsSpec read_nemotron_experts(const Settings& given) {
  const Settings json = given.with_defaults(R"({"n_routed_experts": 8, "num_experts_per_tok": 2,
      "n_group": 1, "topk_group": 1, "routed_scaling_factor": 1})");
  ExpertsSpec spec{.router = read_sigmoid_router(json, "mixer.gate"),
                   .prefix = "mixer.experts",
                   .expert = read_nemotron_mlp(json, "", "moe_intermediate_size", 7688),
                   .shared = read_nemotron_mlp(json, "mixer.shared_experts.",
                                               "moe_shared_expert_intermediate_size", 7688),
                   .to_latent = "mixer.fc1_latent_proj",
                   .from_latent = "mixer.fc2_latent_proj"};
  if (json.has("moe_latent_size")) spec.expert.width = json.size("moe_latent_size");
  if (std::exchange(spec.expert.bias, false) && spec.expert.width > 0)
    json.reject("mlp_bias", "which weft lacks beside moe_latent_size");
  return spec;
}

}  // namespace

Layer NemotronBlock::build(const Builder& builder) const {
  const Norm normalize(builder, "norm", norm);
  const Layer mix = std::visit([&](const auto& spec) { return build_mixer(builder, spec); }, mixer);
  return [=](const Var& x) { return x + mix(normalize(x)); };
}

ModelConfig read_nemotron_h(const Settings& json) {
  const FamilyDefaults defaults{.kv_heads = 8, .head_dim = 128, .max_positions = 4096};
  ModelConfig config = read_llama_frame(json, defaults);
  config.published_body = "backbone.";
  config.names.embedding = "embeddings";
  config.names.final_norm = "norm_f";
  config.final_norm.eps = static_cast<float>(json.number("layer_norm_epsilon", 1e-5));
  config.untrained_row.reset();
  AttentionSpec attention = read_heads(json, config, defaults);
  attention.names = {{"mixer.q_proj", "mixer.k_proj", "mixer.v_proj"}, "mixer.o_proj"};

  for (const char kind : read_nemotron_pattern(json)) {
    NemotronBlock block{config.final_norm, attention};
    if (kind == 'M') block.mixer = read_nemotron_mamba(json, config.final_norm.eps);
    if (kind == '-') block.mixer = read_nemotron_mlp(json, "mixer.", "intermediate_size", 21504);
    if (kind == 'E') block.mixer = read_nemotron_experts(json);
    config.add_layers(block);
  }
  return config;
}

}  // namespace weft
