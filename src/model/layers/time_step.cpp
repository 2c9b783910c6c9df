#include "model/layers/time_step.h"

namespace weft {

// A new model starts with steps of 0.01, and with heads that remember from about ten tokens to a
// thousand.
TimeStep::TimeStep(const Builder& builder, const std::string& prefix, int64_t heads, float least,
                   float most)
    : least_(least), most_(most) {
  Parameter bias = builder.split_vector(prefix + "dt_bias", heads, true);
  Parameter log_rates = builder.split_vector(prefix + "A_log", heads, true);
  bias.mean = std::log(0.01F);
  log_rates.stddev = 1.2F;
  bias_ = builder.add(std::move(bias));
  log_rates_ = builder.add(std::move(log_rates));
}

ops::TimeStep TimeStep::op(const Pass& pass, Tensor step_logits, Tensor beta_logits) const {
  return {least_,
          most_,
          std::move(step_logits),
          std::move(beta_logits),
          pass.weights.value(bias_),
          pass.weights.value(log_rates_)};
}

TimeStep::Result TimeStep::operator()(const Var& step_logits,
                                      const std::optional<Var>& beta_logits) const {
  Pass& pass = step_logits.pass();
  const Rows& rows = step_logits.rows();
  ops::TimeStep forward =
      op(pass, step_logits.value(), beta_logits ? beta_logits->value() : Tensor());
  forward.log_decay = rows.matrix(bias_->cols, DType::kF32);
  forward.beta = rows.matrix(bias_->cols, DType::kF32);
  rows.run(forward);

  Result y{step_logits.with(forward.log_decay), step_logits.with(forward.beta)};
  y.log_decay.on_backward(
      Saves::kValues,
      [this, &pass, rows, steps = forward.step_logits, betas = forward.beta_logits,
       of_beta = y.beta.gradient(), to_steps = step_logits.gradient(),
       to_betas = beta_logits ? beta_logits->gradient() : nullptr](const Gradient& grad) {
        const ops::TimeStepBackward backward{op(pass, steps, betas),
                                             grad.values,
                                             of_beta->take().values,
                                             to_steps->room(),
                                             to_betas ? to_betas->room() : Tensor(),
                                             pass.weights.grad(bias_),
                                             pass.weights.grad(log_rates_)};
        rows.run(backward);
        to_steps->add({backward.grad_step_logits});
        if (to_betas) to_betas->add({backward.grad_beta_logits});
      });
  return y;
}

}  // namespace weft
