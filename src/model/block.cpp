#include "model/block.h"

#include <utility>

namespace weft {

Block::Block(const Builder& builder, int64_t layer, const Tensor& angles)
    : name_("layers." + std::to_string(layer)),
      unit_(builder.unit),
      attention_norm_(builder, builder.config.names.attention_norm),
      mlp_norm_(builder, builder.config.names.mlp_norm),
      attention_(builder, layer, angles) {
  if (builder.config.layers[layer].sparse) {
    experts_.emplace(builder);
  } else {
    mlp_.emplace(builder, builder.config.names.mlp, builder.config.inner);
  }
}

Tensor Block::attend(const Step& step, Stream x, Saved& saved) const {
  const Tensor normed = attention_norm_.forward(step, std::exchange(x, {}), saved.attention_norm);
  const Tensor update = step.reduce(attention_.forward(step, normed, saved.attention));
  return mlp_norm_.forward(step, {saved.attention_norm.in, update}, saved.mlp_norm);
}

Stream Block::forward(const Step& step, Stream x, Saved& saved) const {
  const Scope scope(step.backend, name_);
  const Tensor normed = attend(step, std::move(x), saved);
  Stream y{saved.mlp_norm.in, step.reduce(mlp_ ? mlp_->forward(step, normed, saved.mlp)
                                               : experts_->forward(step, normed, saved.experts))};
  if (!step.training) {
    saved = {};
  } else if (step.recompute == Recompute::kFull) {
    saved = {.attention_norm = {saved.attention_norm.in}};
  } else if (step.recompute == Recompute::kSelective) {
    saved.mlp = {};
    saved.experts = {};
  } else if (renormalizes()) {
    saved.mlp.up.in = {};
  }
  return y;
}

void Block::recompute(const Step& step, Saved& saved) const {
  const Scope scope(step.backend, "again");
  const Tensor normed = step.recompute == Recompute::kFull
                            ? attend(step, {saved.attention_norm.in}, saved)
                            : mlp_norm_.forward(step, {saved.mlp_norm.in}, saved.mlp_norm);
  if (mlp_) {
    mlp_->replay(step, normed, saved.mlp);
  } else {
    experts_->forward(step, normed, saved.experts);
  }
}

Gradient Block::backward(const Step& step, Gradient grad, Saved saved) const {
  const Scope scope(step.backend, name_);
  if (step.recompute != Recompute::kNone) {
    recompute(step, saved);
  } else if (renormalizes()) {
    saved.mlp.up.in = mlp_norm_.forward(step, {saved.mlp_norm.in}, saved.mlp_norm);
  }
  const auto gathered = [&] { return Gradient{step.gather(grad.values), grad.column_sums}; };

  Tensor partial = mlp_ ? mlp_->backward(step, gathered(), std::move(saved.mlp))
                        : experts_->backward(step, gathered().values, std::move(saved.experts));
  grad = mlp_norm_.backward(step, partial, grad.values, std::exchange(saved.mlp_norm, {}),
                            attention_.learns_output_bias());
  partial = attention_.backward(step, gathered(), std::move(saved.attention));
  return attention_norm_.backward(step, partial, grad.values, saved.attention_norm,
                                  mlp_ && mlp_->learns_output_bias());
}

}  // namespace weft
