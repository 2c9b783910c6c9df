#include "model/attention.h"

#include "model/inputs.h"

namespace weft {
namespace {

LinearSpec qkv_spec(const ModelConfig& c) {
  const std::vector parts = {c.heads * c.head_dim, c.key_heads * c.head_dim,
                             c.key_heads * c.head_dim};
  LinearSpec spec{.inputs = c.width, .split = LinearSpec::Split::kOutputs, .bias = c.qkv_bias};
  for (size_t i = 0; i < c.names.qkv.size(); ++i) {
    spec.modules.push_back(
        {c.names.qkv[i], c.names.qkv.size() == 1 ? parts : std::vector{parts[i]}});
  }
  return spec;
}

LinearSpec out_spec(const ModelConfig& c) {
  return {.modules = {{c.names.attention_out, {c.width}}},
          .inputs = c.heads * c.head_dim,
          .split = LinearSpec::Split::kInputs,
          .bias = c.attention_out_bias};
}

}  // namespace

Attention::Attention(const Builder& builder, int64_t layer, const Tensor& angles)
    : layer_(layer),
      heads_{builder.config.heads / builder.place.layout.tp,
             builder.config.key_heads / builder.place.layout.tp, builder.config.head_dim,
             builder.config.layers[layer].window, builder.config.layers[layer].attention_scale},
      eps_(builder.config.eps),
      angles_(angles),
      qkv_(builder, qkv_spec(builder.config)),
      out_(builder, out_spec(builder.config)) {
  if (!builder.config.qk_norm) return;
  const WeightNames& names = builder.config.names;
  q_norm_ = builder.add_vector(names.q_norm + ".weight", heads_.dim, 1, Spread::kPartial);
  k_norm_ = builder.add_vector(names.k_norm + ".weight", heads_.dim, 1, Spread::kPartial);
}

Tensor Attention::rotate(const Step& step, const Tensor& qkv) const {
  const Tensor plain = queries_and_keys(qkv);
  ops::Rope op{heads_, eps_, plain, plain, step.inputs->positions, angles_};
  if (q_norm_ != nullptr) {
    op.out = step.rows(plain.cols);
    op.q_weight = q_norm_->value;
    op.k_weight = k_norm_->value;
  }
  if (angles_) step.run(op);
  return op.out;
}

void Attention::rotate_backward(const Step& step, const Tensor& grad_qkv, const Tensor& qkv) const {
  ops::RopeBackward op{heads_, eps_, queries_and_keys(grad_qkv), step.inputs->positions, angles_};
  if (q_norm_ != nullptr) {
    op.in = queries_and_keys(qkv);
    op.q_weight = q_norm_->value;
    op.k_weight = k_norm_->value;
    op.grad_q_weight = q_norm_->grad;
    op.grad_k_weight = k_norm_->grad;
  }
  if (angles_) step.run(op);
}

Tensor Attention::forward(const Step& step, const Tensor& x, Saved& saved) const {
  const Scope scope(step.backend, "attention");
  saved.qkv = qkv_.forward(step, x, saved.qkv_linear);
  saved.rotated = rotate(step, saved.qkv);
  saved.mixed = step.rows(heads_.query_width());
  const Tensor q = queries(saved.rotated);
  const Tensor k = keys(saved.rotated);
  const Tensor v = values(saved.qkv);
  if (step.cache != nullptr) {
    step.run(ops::CachedAttention{heads_, step.cache->capacity, q, k, v, step.inputs->slots,
                                  step.inputs->positions, step.cache->layers[layer_], saved.mixed});
  } else {
    if (step.training) saved.lse = step.rows(heads_.query_heads, DType::kF32);
    step.run(ops::Attention{heads_, step.inputs->sequences, q, k, v, saved.mixed, saved.lse});
  }
  return out_.forward(step, saved.mixed, saved.out_linear);
}

Tensor Attention::backward(const Step& step, const Gradient& grad, Saved saved) const {
  const Scope scope(step.backend, "attention");
  const Tensor grad_qkv = step.rows(saved.qkv.cols);
  step.run(
      ops::AttentionBackward{.heads = heads_,
                             .sequences = step.inputs->sequences,
                             .q = queries(saved.rotated),
                             .k = keys(saved.rotated),
                             .v = values(saved.qkv),
                             .out = saved.mixed,
                             .lse = saved.lse,
                             .grad_out = out_.backward(step, grad, std::move(saved.out_linear)),
                             .grad_q = queries(grad_qkv),
                             .grad_k = keys(grad_qkv),
                             .grad_v = values(grad_qkv)});
  rotate_backward(step, grad_qkv, saved.qkv);
  return qkv_.backward(step, {grad_qkv}, std::move(saved.qkv_linear));
}

}  // namespace weft
