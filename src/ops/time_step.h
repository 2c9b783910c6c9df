#pragma once

// How much a recurrent head forgets and takes in at each token, as ops::LinearAttention needs it.

#include "ops/activation.h"

namespace weft::ops {

// step = softplus(step_logits + step_bias), kept from `least` to `most`
// log_decay = -exp(log_rates) * step
// beta = sigmoid(beta_logits) in gated DeltaNet, and without those the step, as in Mamba-2
struct TimeStep {
  float least = 0, most = INFINITY;
  Tensor step_logits;           // [tokens, heads], and may be a slice of columns.
  Tensor beta_logits;           // Optional, and alike.
  Tensor step_bias, log_rates;  // fp32 [1, heads]
  Tensor log_decay, beta;       // fp32 [tokens, heads]

  std::vector<Argument> inputs() {
    return {strided(like("step_logits", step_logits, kRead, step_logits)),
            optional(strided(like("beta_logits", beta_logits, kRead, step_logits))),
            shaped("step_bias", step_bias, kRead, kF32, 1, step_logits.cols),
            like("log_rates", log_rates, kRead, step_bias)};
  }
  Argument per_head(std::string_view name, Tensor& tensor, Access access) const {
    return shaped(name, tensor, access, kF32, step_logits.rows, step_logits.cols);
  }
  Signature signature() {
    Signature whole{"time_step", inputs(), elements(step_logits)};
    whole.arguments.insert(whole.arguments.end(), {per_head("log_decay", log_decay, kWrite),
                                                   per_head("beta", beta, kWrite)});
    return whole;
  }
};

struct TimeStepBackward {
  TimeStep forward;  // Its results aren't read.
  Tensor grad_log_decay, grad_beta;
  Tensor grad_step_logits, grad_beta_logits;
  Tensor grad_step_bias, grad_log_rates;  // Each optional.

  Signature signature() {
    const Tensor& logits = forward.step_logits;
    Signature whole{"time_step_backward", forward.inputs(), elements(logits)};
    whole.arguments.insert(
        whole.arguments.end(),
        {forward.per_head("grad_log_decay", grad_log_decay, kRead),
         forward.per_head("grad_beta", grad_beta, kRead),
         strided(like("grad_step_logits", grad_step_logits, kWrite, logits)),
         optional(strided(like("grad_beta_logits", grad_beta_logits, kWrite, logits)),
                  present(forward.beta_logits)),
         parameter_gradient("grad_step_bias", grad_step_bias, logits.cols),
         parameter_gradient("grad_log_rates", grad_log_rates, logits.cols)});
    return whole;
  }
};

}  // namespace weft::ops

namespace weft::kernels {

class Steps {
 public:
  struct Step {
    float value, slope, rate;  // The rate is below zero.
  };

  explicit Steps(const ops::TimeStep& op)
      : logits_(op.step_logits),
        bias_(op.step_bias),
        log_rates_(op.log_rates),
        least_(op.least),
        most_(op.most) {}

  WEFT_DEVICE Step operator()(int64_t t, int64_t h) const {
    const float x = logits_(t, h) + bias_[h];
    const float softplus = fmaxf(x, 0) + log1pf(expf(-fabsf(x)));
    const float step = fminf(fmaxf(softplus, least_), most_);
    return {step, step == softplus ? ops::sigmoid(x) : 0, -expf(log_rates_[h])};
  }

 private:
  View logits_;
  TypedView<float> bias_, log_rates_;
  float least_, most_;
};

template <class Launcher>
void launch(Launcher& launcher, const ops::TimeStep& op) {
  const Steps steps(op);
  const bool has_logits = ops::present(op.beta_logits);
  const View beta_logits = has_logits ? op.beta_logits : op.step_logits;
  const TypedView<float> log_decay = op.log_decay, beta = op.beta;
  for_each_element(launcher, op.beta.rows, op.beta.cols, [=] WEFT_DEVICE(int64_t t, int64_t h) {
    const Steps::Step step = steps(t, h);
    log_decay(t, h) = step.rate * step.value;
    beta(t, h) = has_logits ? ops::sigmoid(beta_logits(t, h)) : step.value;
  });
}

template <class Launcher>
void launch(Launcher& launcher, const ops::TimeStepBackward& op) {
  const Steps steps(op.forward);
  const TypedView<float> grad_log_decay = op.grad_log_decay, grad_beta = op.grad_beta;
  const View grad_step_logits = op.grad_step_logits;
  const int64_t tokens = op.grad_beta.rows, heads = op.grad_beta.cols;
  const float step_is_beta = op.forward.beta_logits ? 0 : 1;
  const auto grad_logit = [=] WEFT_DEVICE(int64_t t, int64_t h) {
    const Steps::Step step = steps(t, h);
    return (grad_log_decay(t, h) * step.rate + grad_beta(t, h) * step_is_beta) * step.slope;
  };
  add_column_sums(launcher, tokens, op.grad_step_bias, grad_logit);
  add_column_sums(launcher, tokens, op.grad_log_rates, [=] WEFT_DEVICE(int64_t t, int64_t h) {
    const Steps::Step step = steps(t, h);
    return grad_log_decay(t, h) * step.rate * step.value;
  });
  for_each_element(launcher, tokens, heads, [=] WEFT_DEVICE(int64_t t, int64_t h) {
    grad_step_logits.put(t, h, grad_logit(t, h));
  });
  if (!op.forward.beta_logits) return;
  const View beta_logits = op.forward.beta_logits, grad_beta_logits = op.grad_beta_logits;
  for_each_element(launcher, tokens, heads, [=] WEFT_DEVICE(int64_t t, int64_t h) {
    const float beta = ops::sigmoid(beta_logits(t, h));
    grad_beta_logits.put(t, h, grad_beta(t, h) * beta * (1 - beta));
  });
}

}  // namespace weft::kernels
