#include "model/norm.h"

namespace weft {

Norm::Norm(const Builder& builder, const std::string& name)
    : name_(name), kind_(builder.config.norm), eps_(builder.config.eps) {
  const Spread spread = builder.place.splits_tokens() ? Spread::kPartial : Spread::kCopied;
  weight_ = builder.add_vector(name + ".weight", builder.config.width, 1, spread);
  if (kind_ == ops::NormKind::kLayer) {
    bias_ = builder.add_vector(name + ".bias", builder.config.width, 0, spread);
  }
}

Tensor Norm::forward(const Step& step, const Stream& x, Saved& saved) const {
  const Scope scope(step.backend, name_);
  const Step own = step.stream();
  const ops::Norm op{.kind = kind_,
                     .eps = eps_,
                     .in = x.base,
                     .addend = x.update,
                     .sum = x.update,  // In place: the update isn't needed again.
                     .weight = weight_->value,
                     .bias = bias_ != nullptr ? bias_->value : Tensor(),
                     .out = own.rows(x.base.cols),
                     .stats = own.rows(2, DType::kF32)};
  own.run(op);
  saved = {x.update ? op.sum : op.in, op.stats};
  return step.gather(op.out);
}

Gradient Norm::backward(const Step& step, const Tensor& partial, const Tensor& around,
                        const Saved& saved, bool for_bias) const {
  const Scope scope(step.backend, name_);
  const Step own = step.stream();
  Gradient grad{step.reduce(partial),
                own.column_sums(partial.cols, for_bias && !step.groups.place.splits_tokens())};
  own.run(ops::NormBackward{.kind = kind_,
                            .in = saved.in,
                            .weight = weight_->value,
                            .stats = saved.stats,
                            .grad_out = grad.values,
                            .grad_residual = around,
                            .grad_in = grad.values,
                            .grad_weight = weight_->grad,
                            .grad_bias = bias_ != nullptr ? bias_->grad : Tensor(),
                            .grad_in_sum = grad.column_sums});
  return grad;
}

}  // namespace weft
