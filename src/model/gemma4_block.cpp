#include "model/gemma4_block.h"

#include <cmath>
#include <numbers>

#include "model/layers/group_norm.h"
#include "model/layers/vocabulary.h"
#include "model/tape/recompute.h"
#include "model/tape/shapes.h"
#include "model/tape/side_values.h"
#include "model/tape/tensor_parallel.h"

namespace weft {
namespace {

// It takes the stream's own rows, so every tensor-parallel rank has all of it.
Linear linear_on_stream(const Builder& builder, const std::string& name, int64_t inputs,
                        int64_t outputs) {
  return {builder,
          {.modules = {{name, {outputs}}}, .inputs = inputs, .unsplit = builder.on_stream()}};
}

// The MLP's update, and with experts the sum of theirs and the MLP's, each between norms of its
// own.
Layer gemma4_feed_forward(const Builder& builder, const Gemma4Block& spec) {
  const Norm before_mlp(builder, "pre_feedforward_layernorm", spec.norm);
  const Mlp mlp(builder, spec.mlp);
  if (!spec.experts) return [=](const Var& x) { return mlp(before_mlp(x)); };

  const Norm after_mlp(builder, "post_feedforward_layernorm_1", spec.norm);
  const Norm before_router(builder, "router", spec.norm, ".scale");
  const Norm before_experts(builder, "pre_feedforward_layernorm_2", spec.norm);
  const Experts experts(builder, *spec.experts);
  const Norm after_experts(builder, "post_feedforward_layernorm_2", spec.norm);
  const Layer mixture =
      [=, scale = 1 / std::sqrt(static_cast<float>(builder.config.width))](const Var& x) {
        const Var scored = scaled(before_router(x), scale);
        return experts(before_experts(x), scored);
      };
  return [=](const Var& x) {
    const Var dense = after_mlp(mlp(before_mlp(x)));
    return dense + after_experts(checkpointed(Recompute::kSelective, x, std::cref(mixture)));
  };
}

// The update that the layer's own input makes, through a gate from the stream.
Layer gated_input(const Builder& builder, const Gemma4Block& spec, const SideValue& input) {
  builder.takes(input);
  const int64_t width = builder.config.width;
  const Linear gate = linear_on_stream(builder, "per_layer_input_gate", width, input.width);
  const Linear project = linear_on_stream(builder, "per_layer_projection", input.width, width);
  const Norm norm(builder, "post_per_layer_input_norm", spec.norm);
  return [=, activation = spec.mlp.activation](const Var& x) {
    const TapeScope scope(x.pass(), "per_layer_input");
    return norm(project(gated(activation, gate(x), take(x.pass(), input))));
  };
}

}  // namespace

Layer Gemma4Attention::build(const Builder& builder) const {
  const ops::Heads own = own_heads(builder);
  const NormSpec norm = qk_norm.value_or(NormSpec());
  const SideValue keys{shared + ".k", kv_heads * head_dim, true},
      values{shared + ".v", keys.width, true};
  for (const SideValue& side : {keys, values}) {
    if (!shared.empty()) borrows ? builder.takes(side) : builder.gives(side);
  }
  LinearSpec projections = input_projections(builder);
  projections.modules.resize(borrows ? 1 : values_are_keys ? 2 : 3);
  const Linear in(builder, projections);
  Rope rotate(builder, rope.value_or(RopeConfig()),
              {own.query_heads, borrows ? 0 : own.kv_heads, own.dim});
  rotate.add_norms(builder, norm, names.q_norm, borrows ? "" : names.k_norm);
  const GroupNorm v_norm{head_dim, norm.eps};
  const DotProductAttention attend(builder, own, {.shared_cache = shared});
  const Linear out = output_projection(builder);

  return [=, *this](const Var& x) {
    const TapeScope scope(x.pass(), "attention");
    const Var projected = in(gather_tokens(x));
    if (borrows)
      return sum_over_ranks(
          out(attend(rotate(projected), take(x.pass(), keys), take(x.pass(), values))));
    const auto [qk, raw_v] =
        values_are_keys
            ? std::array{projected, columns(projected, own.query_width(), own.kv_width())}
            : split(projected, {own.query_width() + own.kv_width()});
    const auto [q, k] = split(rotate(qk), {own.query_width()});
    const Var v = v_norm(raw_v);
    if (!shared.empty()) {
      give(keys, k);
      give(values, v);
    }
    return sum_over_ranks(out(attend(q, k, v)));
  };
}

SideValue PerLayerInputs::of_layer(int64_t layer) const {
  return {fmt::format("per_layer_input.{}", layer), width};
}

Layer PerLayerInputs::build(const Builder& builder) const {
  const ModelConfig& config = builder.config;
  const Vocabulary table(
      builder, {builder.prefix + "embed_tokens_per_layer.weight", config.vocab, layers * width},
      {});
  const Linear project =
      linear_on_stream(builder, "per_layer_model_projection", config.width, layers * width);
  // The projection is divided by the root of the model's width, which a norm sees only in its eps.
  const GroupNorm norm{
      width, eps * static_cast<float>(config.width),
      builder.add_vector("per_layer_projection_norm.weight", width, 1, builder.on_stream())};
  for (int64_t i = 0; i < layers; ++i) builder.gives(of_layer(i));

  return [=, *this](const Var& x) {
    Pass& pass = x.pass();
    const TapeScope scope(pass, "per_layer_inputs");
    const Var rows(pass, pass.tokens, table.look_up(pass));
    rows.on_backward(Saves::kValues, [&table, &pass](const Gradient& grad) {
      if (table.learns()) table.look_up_backward(pass, grad.values);
    });
    Var all = scaled(sum_over_ranks(rows), std::sqrt(static_cast<float>(width)));
    all = all + norm(project(x));
    const std::vector<Var> parts = split_columns(scaled(all, 1 / std::numbers::sqrt2_v<float>),
                                                 std::vector(layers - 1, width));
    for (int64_t i = 0; i < layers; ++i) give(of_layer(i), parts[i]);
    return x;
  };
}

Layer Gemma4Block::build(const Builder& builder) const {
  const Norm before_attention(builder, "input_layernorm", norm);
  const Layer attend = attention.build(builder);
  const Norm after_attention(builder, "post_attention_layernorm", norm);
  const Layer feed_forward = gemma4_feed_forward(builder, *this);
  const Norm after_feed_forward(builder, "post_feedforward_layernorm", norm);
  const Layer add_input = own_input ? gated_input(builder, *this, *own_input) : nullptr;
  // It gets no gradient, and a vector doesn't decay, so the optimizer leaves it as it is.
  const Weight stored{builder.prefix + "layer_scalar", 1, 1, Weight::Form::kVector, true};
  const Parameter* scalar = builder.add({.cols = 1, .pieces = {Piece::all_of(stored)}, .mean = 1});

  return [=](Var x) {  // x: [tokens, width]
    x = x + after_attention(attend(before_attention(x)));
    x = x + after_feed_forward(feed_forward(x));
    if (add_input) x = x + add_input(x);
    return scaled(x, scalar, false);
  };
}

}  // namespace weft
