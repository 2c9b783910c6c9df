#include "model/layers/router.h"

#include "model/tape/arithmetic.h"

namespace weft {
namespace {

// vector[choices], over the rows of x: fp32 [tokens, k]
Var entries_of(const Parameter* vector, const Tensor& choices, const Var& x) {
  const Pass& pass = x.pass();
  const Rows& rows = x.rows();
  const auto as_column = [](const Tensor& values) { return values.reshape(values.size(), 1); };
  Var y = x.with(rows.matrix(choices.cols, DType::kF32));
  rows.run(
      ops::GatherRows{as_column(pass.weights.value(vector)), choices.flat(), as_column(y.value())});
  y.on_backward(Saves::kValues, [=, &pass](const Gradient& grad) {
    if (const Tensor sums = pass.weights.grad(vector))
      rows.run(ops::ScatterRows{as_column(grad.values), choices.flat(), as_column(sums)});
  });
  return y;
}

// Runs `op` into `onto` or a new matrix, unless nothing will read the result.
Var combined(ops::Combine op, const Var& weights, Saves saves,
             const std::optional<Var>& onto = {}) {
  if (weights.pass().tape.needs_result(saves)) {
    op.out = onto ? onto->value() : weights.rows().matrix(op.in.cols);
    op.accumulate = onto.has_value();
    weights.rows().run(op);
  }
  return weights.with(std::move(op.out));
}

}  // namespace

Router::Router(const Builder& builder, const RouterSpec& spec)
    : spec_(spec),
      score_(builder, {.modules = {{spec.name, {spec.routing.experts}}},
                       .inputs = builder.config.width,
                       .bias = spec.has_bias,
                       .is_router = true,
                       .fp32_output = spec.fp32_logits}) {
  builder.description.routing = spec.routing;
  const auto for_each_expert = [&](const std::string& name, float start, Placement placement) {
    const Weight whole{builder.prefix + name, 1, spec.routing.experts, Weight::Form::kVector, true};
    return name.empty() ? nullptr
                        : builder.add({.cols = whole.cols,
                                       .pieces = {Piece::all_of(whole)},
                                       .mean = start,
                                       .placement = placement});
  };
  // It gets no gradient, and a vector doesn't decay, so the optimizer leaves it as it is.
  bias_ = for_each_expert(spec.selection_bias, 0, Placement::kReplicated);
  scales_ = for_each_expert(spec.expert_scales, 1, Placement::kPartial);
}

Routes Router::operator()(const Var& x) const {
  using enum DType;
  const Pass& pass = x.pass();
  const Rows& rows = x.rows();
  const auto [experts, k, balance] = spec_.routing;
  const Var logits = score_(x);
  const ops::Route op{.normalize = spec_.normalize,
                      .logits = logits.value(),
                      .probabilities = rows.matrix(experts, kF32),
                      .choices = rows.matrix(k, kI32),
                      .weights = rows.matrix(k, kF32),
                      .places = rows.matrix(k, kI32),
                      .sources = rows.times(k).list(kI32),
                      .groups = rows.fixed(kI32, 1, experts + 1),
                      .load = pass.balance.counting ? pass.balance.load : Tensor(),
                      .scoring = spec_.scoring,
                      .scale = spec_.scale,
                      .bias = pass.weights.value(bias_),
                      .expert_groups = spec_.expert_groups,
                      .chosen_groups = spec_.chosen_groups};
  rows.run(op);

  Routes routes{x.with(op.weights), op.places, op.sources, op.groups};
  routes.weights.on_backward(
      Saves::kValues, [this, &pass, rows, probabilities = op.probabilities, choices = op.choices,
                       room = op.logits, to_logits = logits.gradient()](const Gradient& grad) {
        // The ranks' gradients here are partial, so each takes its share of the balance loss.
        rows.run(ops::RouteBackward{.normalize = spec_.normalize,
                                    .balance = pass.balance.scale / pass.groups().tp->size(),
                                    .probabilities = probabilities,
                                    .choices = choices,
                                    .grad_weights = grad.values,
                                    .load = pass.balance.load,
                                    .grad_logits = room,
                                    .scoring = spec_.scoring,
                                    .scale = spec_.scale});
        to_logits->add({room});
      });
  if (scales_ != nullptr) routes.weights = routes.weights * entries_of(scales_, op.choices, x);
  return routes;
}

Var copies_by_expert(const Var& x, const Routes& routes) {
  const Rows copies = x.rows().times(routes.places.cols);
  Var y(x.pass(), copies, copies.matrix(x.cols()));
  copies.run(ops::Distribute{x.value(), routes.places, y.value()});
  y.on_backward(Saves::kValues, [rows = x.rows(), places = routes.places,
                                 to_x = x.gradient()](const Gradient& grad) {
    const Tensor so_far = to_x->take_to_add_to();
    const ops::Combine op{.in = grad.values,
                          .places = places,
                          .out = so_far ? so_far : rows.matrix(grad.values.cols),
                          .accumulate = static_cast<bool>(so_far)};
    rows.run(op);
    to_x->add({op.out});
  });
  return y;
}

Var combine(const Var& copies, const Var& weights, const Tensor& places,
            const std::optional<Var>& onto) {
  const ops::Combine op{copies.value(), places, weights.value()};
  Var y = combined(op, weights, Saves::kValues, onto);
  y.on_backward(Saves::kValues, [op, rows = weights.rows(), to_copies = copies.gradient(),
                                 to_weights = weights.gradient(),
                                 to_onto = onto ? onto->gradient() : nullptr](Gradient grad) {
    const Tensor grad_weights = to_weights->room();
    rows.run(ops::CombineBackward{op.in, op.places, op.weights, grad.values, op.in, grad_weights});
    to_copies->add({op.in});
    to_weights->add({grad_weights});
    if (to_onto) to_onto->add(std::move(grad));
  });
  return y;
}

Slot weights_gradient_from_dots(const Routes& routes) {
  const Var& weights = routes.weights;
  const Rows& rows = weights.rows();
  Slot to_dots = std::make_shared<GradientSlot>(rows.times(routes.places.cols), 1, DType::kF32);
  weights.pass().tape.record(Saves::kValues, [rows, to_dots, places = routes.places,
                                              values = weights.value(),
                                              to_weights = weights.gradient()] {
    const ops::RouterWeightsBackward op{to_dots->take().values, places, values, to_weights->room()};
    rows.run(op);
    to_weights->add({op.grad_weights});
  });
  return to_dots;
}

Var combine_and_forget(const Var& copies, const Routes& routes) {
  const Tensor& weights = routes.weights.value();
  Var y = combined({copies.value(), routes.places, weights}, routes.weights, Saves::kNothing);
  y.on_backward(Saves::kNothing, [sorted = copies.rows(), places = routes.places, weights,
                                  to_copies = copies.gradient()](const Gradient& grad) {
    const ops::Distribute op{grad.values, places, sorted.matrix(grad.values.cols), weights};
    sorted.run(op);
    to_copies->add({op.out});
  });
  return y;
}

}  // namespace weft
