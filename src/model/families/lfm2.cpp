// LFM2: most layers mix tokens with a short gated convolution, and the rest with attention.

#include <algorithm>

#include "model/config_readers.h"
#include "model/layers/convolution.h"
#include "model/layers/norm.h"
#include "model/tape/arithmetic.h"
#include "model/tape/shapes.h"
#include "model/tape/tensor_parallel.h"

namespace weft {
namespace {

// out_proj(c * conv(b * h)), where in_proj gives b, c and h. The ranks divide the channels.
Layer gated_convolution(const Builder& builder, int64_t taps, bool bias) {
  using enum LinearSpec::Split;
  const int64_t width = builder.config.width;
  const Linear in(builder, {{{"conv.in_proj", {width, width, width}}}, width, kOutputs, bias});
  const Convolution convolve(builder, "conv.conv", width, taps, bias);
  const Linear out(builder, "conv.out_proj", width, width, kInputs, bias);
  return [=](const Var& x) {
    const TapeScope scope(x.pass(), "convolution");
    const auto [b, rest] = split(in(gather_tokens(x)), convolve.channels());
    const auto [c, h] = split(rest, convolve.channels());
    return sum_over_ranks(out(c * convolve(b * h)));
  };
}

struct Lfm2Block {
  NormSpec norm;
  std::optional<AttentionSpec> attention;  // Without it, the block convolves.
  int64_t taps = 0;
  bool convolution_bias = false;
  MlpSpec mlp;

  Layer build(const Builder& builder) const {
    const Norm mixer_norm(builder, "operator_norm", norm);
    const Layer mix = attention ? Attention(builder, *attention)
                                : gated_convolution(builder, taps, convolution_bias);
    const Norm mlp_norm(builder, "ffn_norm", norm);
    const Mlp feed_forward(builder, mlp);
    return [=](Var x) {  // x: [tokens, width]
      x = x + mix(mixer_norm(x));
      return x + feed_forward(mlp_norm(x));
    };
  }
  bool operator==(const Lfm2Block&) const = default;
};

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

  const Lfm2Block convolving{
      .norm = config.final_norm,
      .taps = json.integer("conv_L_cache", 3, 1, 1024),
      .convolution_bias = json.flag("conv_bias", false),
      .mlp = {.intermediate = read_lfm2_intermediate(json),
              .names = {{"feed_forward.w1", "feed_forward.w3"}, "feed_forward.w2"}}};
  AttentionSpec attention = read_heads(json, config, defaults);
  attention.rope = read_rope(json, attention.head_dim, config.max_positions, 1e6);
  attention.qk_norm = config.final_norm;
  attention.names = {.out = "self_attn.out_proj",
                     .q_norm = "self_attn.q_layernorm",
                     .k_norm = "self_attn.k_layernorm"};
  const Lfm2Block attending{.norm = convolving.norm, .attention = attention, .mlp = convolving.mlp};

  const std::vector<int32_t> full = json.integers("full_attn_idxs");
  const auto by_default = [&](int64_t layer) {
    return json.has("full_attn_idxs") && std::ranges::count(full, layer) == 0;
  };
  for (const bool convolves : read_layer_types(json, "conv", by_default))
    config.add_layers(convolves ? convolving : attending);
  return config;
}

}  // namespace weft
