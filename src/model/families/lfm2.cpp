// LFM2: most layers mix tokens with a short gated convolution, and the rest with attention.

#include "model/families/lfm2.h"

#include <algorithm>

#include "model/config_readers.h"
#include "model/layers/convolution.h"
#include "model/tape/shapes.h"
#include "model/tape/tensor_parallel.h"

namespace weft {

Layer GatedConvolution::build(const Builder& builder) const {
  using enum LinearSpec::Split;
  const int64_t width = builder.config.width, own = builder.share_of(width, "channels");
  const Linear in(builder, {{{"conv.in_proj", {width, width, width}}}, width, kOutputs, bias});
  const Convolution convolve(builder, {"conv.conv", {width}}, taps, bias);
  const Linear out(builder, "conv.out_proj", width, width, kInputs, bias);
  return [=](const Var& x) {
    const TapeScope scope(x.pass(), "convolution");
    const auto [b, c, h] = split(in(gather_tokens(x)), {own, own});
    return sum_over_ranks(out(c * convolve(b * h)));
  };
}

namespace {

int64_t read_lfm2_intermediate(const Settings& json) {
  const int64_t given =
      json.size(json.has("block_ff_dim") ? "block_ff_dim" : "intermediate_size", 12288);
  if (!json.flag("block_auto_adjust_ff_dim", true)) return given;
  const int64_t gated = 2 * given / 3;  // Three matrices then have as many weights as two had.
  constexpr char kKey[] = "block_ffn_dim_multiplier";
  const double size = static_cast<double>(gated) * json.positive(kKey, 1);
  if (size < 1 || size > 1 << 24)
    json.reject(kKey, "which leaves the MLP too few or too many columns");
  return json.is_null(kKey)
             ? gated
             : round_up(static_cast<int64_t>(size), json.size("block_multiple_of", 256));
}

}  // namespace

ModelConfig read_lfm2(const Settings& json) {
  const FamilyDefaults defaults{
      .kv_heads = 8, .max_positions = 128000, .tied = true, .pad_token = 0};
  ModelConfig config = read_llama_frame(json, defaults);
  config.names.final_norm = "embedding_norm";
  config.final_norm.eps = static_cast<float>(json.number("norm_eps", 1e-5));
  config.tied = json.flag("tie_embedding", config.tied);

  const PreNormBlock<GatedConvolution> convolving{
      .norm = config.final_norm,
      .attention = {json.integer("conv_L_cache", 3, 1, ops::kMostTaps),
                    json.flag("conv_bias", false)},
      .mlp = {.intermediate = read_lfm2_intermediate(json),
              .names = {{"feed_forward.w1", "feed_forward.w3"}, "feed_forward.w2"}},
      .attention_norm_name = "operator_norm",
      .mlp_norm_name = "ffn_norm"};
  AttentionSpec attention = read_heads(json, config, defaults);
  attention.rope = read_rope(json, attention.head_dim, config.max_positions, 1e6);
  attention.qk_norm = config.final_norm;
  attention.names = {.out = "self_attn.out_proj",
                     .q_norm = "self_attn.q_layernorm",
                     .k_norm = "self_attn.k_layernorm"};

  const std::vector<int32_t> full = json.integers("full_attn_idxs");
  const auto by_default = [&](int64_t layer) {
    return json.has("full_attn_idxs") && std::ranges::count(full, layer) == 0;
  };
  for (const bool convolves : read_layer_types(json, "conv", by_default))
    convolves ? config.add_layers(convolving) : config.add_layers(convolving.with(attention));
  return config;
}

}  // namespace weft
