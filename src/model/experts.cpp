#include "model/experts.h"

#include <fmt/core.h>

namespace weft {
namespace {

using enum DType;

Mlp own_experts(const Builder& builder) {
  const ModelConfig& c = builder.config;
  const int64_t count = c.experts.count / builder.place.layout.ep;
  std::vector<std::string> prefixes(count);
  for (int64_t i = 0; i < count; ++i) {
    prefixes[i] = fmt::format("{}.{}.", c.names.experts, builder.place.ep() * count + i);
  }
  return {builder, c.names.expert, c.experts.inner, prefixes, count};
}

Tensor converted_on(const Step& step, const Tensor& rows, DType dtype) {
  Tensor result = step.rows(rows.cols, dtype);
  step.run(ops::Copy{rows, result});
  return result;
}

}  // namespace

Experts::Experts(const Builder& builder)
    : config_(builder.config.experts),
      router_(builder, {{{builder.config.names.router, {config_.count}}}, builder.config.width}),
      routed_(own_experts(builder)) {
  if (config_.shared_inner == 0) return;
  const ModelConfig& c = builder.config;
  shared_.emplace(builder, c.names.shared_expert, config_.shared_inner);
  shared_gate_.emplace(builder, LinearSpec{{{c.names.shared_gate, {1}}}, c.width});
}

ops::Route Experts::route(const Step& step, const Tensor& logits) const {
  ops::Route op{.normalize = config_.normalize,
                .logits = logits,
                .probabilities = step.rows(config_.count, kF32),
                .choices = step.rows(config_.chosen, kI32),
                .weights = step.rows(config_.chosen, kF32),
                .places = step.rows(config_.chosen, kI32),
                .sources = copies(step).list(kI32),
                .groups = step.fixed(kI32, 1, config_.count + 1),
                .load = step.balance.counting ? step.balance.load : Tensor()};
  step.run(op);
  return op;
}

Tensor Experts::forward(const Step& step, const Tensor& x, Saved& saved) const {
  const Scope scope(step.backend, "mixture");
  saved.route = route(step, router_.forward(step, x, saved.router));
  const Step routed = copies(step);
  const Dispatch& dispatch = saved.dispatch.emplace(routed, config_.chosen, saved.route.groups);
  Tensor rows = routed.rows(x.cols);  // [tokens * k, width]
  routed.run(ops::GatherRows{x, saved.route.sources, rows});
  rows = dispatch.to_experts(routed, rows);
  rows = routed_.forward(dispatch.of_experts(routed), rows, saved.routed, dispatch.groups());
  saved.outputs = dispatch.from_experts(routed, rows);
  Tensor y = step.rows(x.cols);
  step.run(ops::Combine{saved.outputs, saved.route.places, saved.route.weights, y});
  if (shared_) add_shared(step, x, y, saved);
  return y;
}

Tensor Experts::backward(const Step& step, const Tensor& grad, Saved saved) const {
  const Scope scope(step.backend, "mixture");
  const ops::Route& route = saved.route;
  const Step routed = copies(step);
  const Tensor grad_weights = step.rows(config_.chosen, kF32);
  Tensor rows = std::move(saved.outputs);
  step.run(ops::CombineBackward{rows, route.places, route.weights, grad, rows, grad_weights});
  rows = saved.dispatch->to_experts(routed, rows);
  rows = routed_.backward(saved.dispatch->of_experts(routed), {rows}, std::move(saved.routed));
  rows = saved.dispatch->from_experts(routed, rows);
  Tensor grad_x = step.rows(grad.cols);
  step.run(ops::Combine{.in = rows, .places = route.places, .out = grad_x});

  // The ranks' gradients here are partial, so each takes its share of the balance loss.
  step.run(ops::RouteBackward{.normalize = config_.normalize,
                              .balance = step.balance.scale / step.groups.tp->size(),
                              .probabilities = route.probabilities,
                              .choices = route.choices,
                              .grad_weights = grad_weights,
                              .load = step.balance.load,
                              .grad_logits = route.logits});
  router_.backward(step, {route.logits}, std::move(saved.router), grad_x);
  if (shared_) shared_backward(step, grad, grad_x, saved);
  return grad_x;
}

// y += sigmoid(gate(x)) * shared(x)
void Experts::add_shared(const Step& step, const Tensor& x, const Tensor& y, Saved& saved) const {
  saved.shared_output = shared_->forward(step, x, saved.shared);
  saved.gate_logit = converted_on(step, shared_gate_->forward(step, x, saved.gate_linear), kF32);
  saved.gate = step.rows(1, kF32);
  step.run(ops::Activation{ops::Nonlinearity::kSigmoid, saved.gate_logit, saved.gate});
  step.run(
      ops::Combine{.in = saved.shared_output, .weights = saved.gate, .out = y, .accumulate = true});
}

void Experts::shared_backward(const Step& step, const Tensor& grad, const Tensor& grad_x,
                              Saved& saved) const {
  const Tensor grad_gate = step.rows(1, kF32);
  step.run(ops::CombineBackward{
      saved.shared_output, {}, saved.gate, grad, saved.shared_output, grad_gate});
  shared_->backward(step, {saved.shared_output}, std::move(saved.shared), grad_x);
  step.run(ops::ActivationBackward{ops::Nonlinearity::kSigmoid, saved.gate_logit, grad_gate,
                                   saved.gate_logit});
  shared_gate_->backward(step, {converted_on(step, saved.gate_logit, step.dtype)},
                         std::move(saved.gate_linear), grad_x);
}

}  // namespace weft
