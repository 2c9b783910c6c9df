#include "pretrained/gguf/layers.h"

#include <cmath>

#include "pretrained/gguf/rope.h"

namespace weft {
namespace {

void require_same_mlp(const GgufModel& model, const MlpSpec& mlp) {
  model.require(mlp.activation == model.architecture.activation, "such activation (hidden_act)");
  model.require(!mlp.bias || model.architecture.has_biases, "mlp_bias");
}

// `kind` ends the tensors' names: "_shexp" for a shared expert.
void add_mlp_tensors(const GgufLayer& layer, const MlpSpec& mlp, const std::string& kind) {
  require_same_mlp(layer.model, mlp);
  const std::vector<std::string>& up = mlp.names.up;
  if (mlp.joined && !layer.model.architecture.joins_gate_and_up) {
    layer.add_module("ffn_gate" + kind, up[0], runs_of(mlp.intermediate));
    layer.add_module("ffn_up" + kind, up[0], runs_of(mlp.intermediate, mlp.intermediate));
  } else {
    if (up.size() == 2) layer.add_module("ffn_gate" + kind, up.front());
    layer.add_module("ffn_up" + kind, up.back());
  }
  layer.add_module("ffn_down" + kind, mlp.names.down);
}

void add_router(const GgufLayer& layer, const RouterSpec& router) {
  GgufModel& model = layer.model;
  model.set_count("expert_count", router.routing.experts);
  model.set_count("expert_used_count", router.routing.chosen);
  layer.add("ffn_gate_inp.weight", layer.weight(router.name + ".weight").in_fp32());
  if (router.has_bias) layer.add("ffn_gate_inp.bias", layer.weight(router.name + ".bias"));
  if (!router.expert_scales.empty())
    layer.add("ffn_down_exps.scale", layer.weight(router.expert_scales));
  if (router.scoring == ops::Scoring::kSoftmax) {
    model.require(router.normalize == model.architecture.normalizes_softmax_routing,
                  "such norm_topk_prob");
    return;
  }
  constexpr int64_t kSigmoidGating = 2;
  model.set_count("expert_gating_func", kSigmoidGating);
  model.set("expert_weights_norm", router.normalize);
  model.set("expert_weights_scale", router.scale);
  layer.add("exp_probs_b.bias", layer.weight(router.selection_bias));
  if (router.chosen_groups == router.expert_groups) return;
  model.set_count("expert_group_count", router.expert_groups);
  model.set_count("expert_group_used_count", router.chosen_groups);
}

// [experts, outputs, inputs], in which each expert has the outputs of all the `modules`.
void add_stacked(const GgufLayer& layer, const ExpertsSpec& experts, const std::string& name,
                 const std::vector<std::string>& modules) {
  const int64_t count = experts.router.routing.experts;
  for (const std::string suffix : {".weight", ".bias"}) {
    if (suffix == ".bias" && !experts.expert.bias) continue;
    std::vector<GgufValues> all;
    all.reserve(count * modules.size());
    for (int64_t e = 0; e < count; ++e) {
      for (const std::string& module : modules)
        all.push_back(layer.weight(fmt::format("{}.{}.{}{}", experts.prefix, e, module, suffix)));
    }
    GgufValues stack = GgufValues::stacked(all);
    stack.shape[0] = count;
    stack.shape[1] *= std::ssize(modules);
    layer.add(name + suffix, std::move(stack));
  }
}

}  // namespace

void add_attention(const GgufLayer& layer, const AttentionSpec& attention) {
  const AttentionSpec& a = attention;
  GgufModel& model = layer.model;
  const GgufArchitecture& fixed = model.architecture;
  model.require(fixed.has_own_scale || is_same_factor(a.scale, 1 / std::sqrt(a.head_dim)),
                "such scaling of attention (scale_attn_weights)");
  model.require(!a.scales_by_layer, "scale_attn_by_inverse_layer_idx");
  model.require(fixed.has_biases || (!a.qkv_bias && !a.out_bias), "attention_bias");
  model.require(!fixed.heads_fill_width || a.heads * a.head_dim == model.config.width,
                "head_dim of its own");

  layer.sizes.kv_heads = a.kv_heads;
  layer.sizes.window = a.window;
  const bool is_apart = a.window > 0 && fixed.windows_have_own_rope;
  model.set_count("attention.head_count", a.heads);
  model.set_count(is_apart ? "attention.key_length_swa" : "attention.key_length", a.head_dim);
  model.set_count(is_apart ? "attention.value_length_swa" : "attention.value_length", a.head_dim);
  if (a.cap > 0) model.set("attn_logit_softcapping", a.cap);
  if (a.rope) is_apart ? add_window_rope(model, *a.rope) : add_rope(model, *a.rope);

  // A layer may lack some of these, as when it borrows k and v from another.
  const auto has = [&](const std::string& module) { return layer.has(module + ".weight"); };
  const auto order = [&](int64_t heads) {
    return a.rope ? rotary_order(model, *a.rope, heads, a.head_dim) : Indices();
  };
  const std::vector<std::string>& qkv = a.names.qkv;
  if (qkv.size() == 1) {
    layer.add_module("attn_qkv", qkv[0]);
  } else {
    layer.add_module("attn_q", qkv[0], order(a.heads));
    if (has(qkv[1])) layer.add_module("attn_k", qkv[1], order(a.kv_heads));
    if (has(qkv[2])) layer.add_module("attn_v", qkv[2]);
  }
  if (has(a.names.q_norm)) layer.add_norm("attn_q_norm", a.names.q_norm);
  if (has(a.names.k_norm)) layer.add_norm("attn_k_norm", a.names.k_norm);
  if (!a.names.sinks.empty()) layer.add("attn_sinks.weight", layer.weight(a.names.sinks));
  layer.add_module("attn_output", a.names.out);
}

void add_mlp(const GgufLayer& layer, const MlpSpec& mlp) {
  layer.sizes.mlp = mlp.intermediate;
  add_mlp_tensors(layer, mlp, "");
}

void add_experts(const GgufLayer& layer, const ExpertsSpec& experts) {
  GgufModel& model = layer.model;
  const MlpSpec& expert = experts.expert;
  require_same_mlp(model, expert);
  layer.sizes.expert = expert.intermediate;
  model.set_count("expert_feed_forward_length", expert.intermediate);
  add_router(layer, experts.router);

  const std::vector<std::string>& up = expert.names.up;
  if (model.architecture.joins_gate_and_up) {
    add_stacked(layer, experts, "ffn_gate_up_exps", up);
  } else {
    if (up.size() == 2) add_stacked(layer, experts, "ffn_gate_exps", {up.front()});
    add_stacked(layer, experts, "ffn_up_exps", {up.back()});
  }
  add_stacked(layer, experts, "ffn_down_exps", {expert.names.down});
  if (expert.width > 0) {
    model.set_count("moe_latent_size", expert.width);
    layer.add_module("ffn_latent_down", experts.to_latent);
    layer.add_module("ffn_latent_up", experts.from_latent);
  }

  if (!experts.shared) return;
  model.set_count("expert_shared_feed_forward_length", experts.shared->intermediate);
  add_mlp_tensors(layer, *experts.shared, "_shexp");
  if (experts.shared_gate.empty()) return;
  layer.add("ffn_gate_inp_shexp.weight",
            layer.weight(experts.shared_gate + ".weight").in_fp32().reshaped({model.config.width}));
}

void set_recurrent_sizes(GgufModel& model, const ops::RecurrentHeads& heads, int64_t taps) {
  model.require(taps > 1, "convolution whose kernel is 1 wide");
  model.set_count("ssm.conv_kernel", taps);
  model.set_count("ssm.inner_size", heads.value_width());
  model.set_count("ssm.state_size", heads.key_dim);
  model.set_count("ssm.time_step_rank", heads.value_heads);
  model.set_count("ssm.group_count", heads.key_heads);
}

GgufValues decay_rates(const GgufValues& a_log) {
  return a_log.mapped([](float value) { return -std::exp(value); });
}

void add_mamba(const GgufLayer& layer, const Mamba2& mamba) {
  layer.model.require(mamba.least_step == 0 && std::isinf(mamba.most_step), "time_step_limit");
  const ops::RecurrentHeads heads{mamba.groups, mamba.heads, mamba.state_size, mamba.head_dim};
  layer.model.require(!mamba.projection_bias,
                      "biases in Mamba's projections (mamba_proj_bias, use_bias)");
  layer.model.require(mamba.norm_groups == mamba.groups, "one norm over several mamba_n_groups");
  layer.model.require(
      heads.value_width() % mamba.state_size == 0,
      "Mamba whose state size (mamba_d_state, ssm_state_size) doesn't divide its width");
  set_recurrent_sizes(layer.model, heads, mamba.taps);

  const auto weight = [&](const char* name) { return layer.weight(mamba.prefix + name); };
  layer.add("ssm_in.weight", weight("in_proj.weight"));
  layer.add("ssm_conv1d.weight", weight("conv1d.weight"));
  const int64_t channels = heads.value_width() + 2 * heads.key_width();
  layer.add("ssm_conv1d.bias", mamba.convolution_bias
                                   ? weight("conv1d.bias")
                                   : GgufValues::of(std::vector<float>(channels)));
  layer.add("ssm_dt.bias", weight("dt_bias"));
  layer.add("ssm_a", decay_rates(weight("A_log")).reshaped({mamba.heads, 1}));
  layer.add("ssm_d", weight("D").reshaped({mamba.heads, 1}));
  layer.add("ssm_norm.weight",
            weight("norm.weight").reshaped({mamba.groups, heads.value_width() / mamba.groups}));
  layer.add("ssm_out.weight", weight("out_proj.weight"));
}

void add_sandwich_block(const GgufLayer& layer, const SandwichBlock& block) {
  layer.add_norm("attn_norm", block.norm_names[0]);
  add_attention(layer, block.attention);
  layer.add_norm("post_attention_norm", block.norm_names[1]);
  layer.add_norm("ffn_norm", block.norm_names[2]);
  add_mlp(layer, block.mlp);
  layer.add_norm("post_ffw_norm", block.norm_names[3]);
}

GgufModel of_standard_blocks(const ModelFiles& files, GgufArchitecture architecture) {
  GgufModel model(files, std::move(architecture));
  for (const GgufLayer& layer : model.layers()) add_block<AttentionSpec>(layer, add_attention);
  return model;
}

}  // namespace weft
