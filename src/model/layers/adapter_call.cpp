#include "model/layers/adapter_call.h"

namespace weft {

AdapterCall::AdapterCall(const Adapters& adapters, const Parameter* weight, const Var& x,
                         Tensor groups)
    : adapters_(&adapters),
      weight_(weight),
      pass_(&x.pass()),
      rows_(x.rows()),
      groups_(std::move(groups)) {}

void AdapterCall::prepare(const Tensor& x, ops::Matmul frozen) {
  const Weights& weights = pass_->weights;
  low_rank_ = rows_.matrix(adapters_->ranks);
  if (has_dora()) ungained_ = rows_.matrix(adapters_->outputs);
  if (has_dora() && drops()) rows_.run(ops::Fill{ungained_});  // For modules with no adapter.
  for (const Adapter& adapter : runs()) {
    const Tensor in = input_of(adapter, x), own = adapter.ranks_of(low_rank_);
    run(ops::Matmul{.a = in,
                    .b = a_of(adapter, weights.value(adapters_->a)),
                    .out = own,
                    .scale = adapter.scale});
    if (!has_dora() || !drops()) continue;
    run(ops::FusedMatmul{{.a = in, .b = weight_of(adapter), .out = adapter.outputs_of(ungained_)},
                         own,
                         weights.value(adapter.b)});
  }
  if (const int64_t count = adapters_->stacked; count > 0) {
    rows_.run(ops::KeepOwnRanks{count, adapters_->each[0].rank / count, pass_->inputs.adapters,
                                pass_->routed_tokens, low_rank_});
  }
  if (!has_dora() || drops()) return;
  frozen.out = ungained_;
  run(ops::FusedMatmul{std::move(frozen), low_rank_, joined_b()});
}

void AdapterCall::multiply(const ops::Matmul& frozen, const ops::Epilogue& epilogue) const {
  if (!has_dora()) return run(ops::FusedMatmul{frozen, low_rank_, joined_b(), epilogue});
  if (drops()) {
    run(ops::FusedMatmul{frozen, low_rank_, joined_b()});
    rows_.run(ops::ScaleColumns{ungained_, excess(), {}, frozen.out, 0, true});
  } else {
    rows_.run(ops::ScaleColumns{ungained_, excess(), frozen.bias, frozen.out, 1});
  }
  run(epilogue);
}

void AdapterCall::through_gains(const Tensor& grad) const {
  const Tensor inverse_norms = gains().slice_rows(1, 1);
  for (const Adapter& adapter : adapters_->each) {
    rows_.run(ops::ColumnDots{adapter.outputs_of(grad), adapter.outputs_of(ungained_),
                              adapter.outputs_of(inverse_norms),
                              pass_->weights.grad(adapter.magnitudes)});
  }
  rows_.run(ops::ScaleColumns{grad, excess(), {}, ungained_, 1});
}

Tensor AdapterCall::prepare_backward(const Tensor& grad) const {
  const Weights& weights = pass_->weights;
  if (has_dora()) through_gains(grad);
  const Tensor& grad_l = has_dora() ? ungained_ : grad;
  for (const Adapter& adapter : runs()) {
    const bool is_joined = adapter.b == nullptr;
    ops::LowRankBackward op{.grad_out = adapter.outputs_of(grad_l),
                            .b = is_joined ? joined_b() : weights.value(adapter.b),
                            .low_rank = adapter.ranks_of(low_rank_),
                            .scale = adapter.scale,
                            .groups = groups_};
    for (const Adapter& part : is_joined ? std::span(adapters_->each) : std::span(&adapter, 1)) {
      op.blocks.push_back({part.first_output - adapter.first_output,
                           part.first_rank - adapter.first_rank, weights.grad(part.b)});
    }
    rows_.run(std::move(op));
  }
  return drops() ? grad : grad_l;
}

void AdapterCall::input_gradient(const Tensor& grad, const ops::Matmul& frozen,
                                 const ops::Epilogue& epilogue) {
  using enum ops::MatmulForm;
  const Tensor a = pass_->weights.value(adapters_->a);
  const Tensor grad_l = std::exchange(ungained_, {});  // Under DoRA.
  if (!drops()) return run(ops::FusedMatmul{frozen, low_rank_, a, epilogue, kAB});

  // Each adapter's share of the gradient goes back through its own mask.
  run(frozen);
  if (has_dora()) rows_.run(ops::ScaleColumns{grad, excess(), {}, grad_l});
  const Tensor share = rows_.matrix(a.cols);
  for (const Adapter& adapter : adapters_->each) {
    const Tensor own = adapter.ranks_of(low_rank_), own_a = a_of(adapter, a);
    if (has_dora()) {
      run(ops::FusedMatmul{
          {kAB, adapter.outputs_of(grad_l), weight_of(adapter), share}, own, own_a, {}, kAB});
    } else {
      run(ops::Matmul{kAB, own, own_a, share});
    }
    ops::Dropout masked = dropout(adapter, share, frozen.out);
    masked.accumulate = true;
    rows_.run(std::move(masked));
  }
  run(epilogue);
}

void AdapterCall::gradient_of_a(const Tensor& x) const {
  for (const Adapter& adapter : runs()) {
    run(ops::Matmul{.form = ops::MatmulForm::kAtB,
                    .a = adapter.ranks_of(low_rank_),
                    .b = input_of(adapter, x),
                    .out = a_of(adapter, pass_->weights.grad(adapters_->a)),
                    .accumulate = true});
  }
}

std::span<const Adapters::Adapter> AdapterCall::runs() const {
  if (adapters_->together && !drops()) return {&*adapters_->together, 1};
  return adapters_->each;
}

Tensor AdapterCall::a_of(const Adapter& adapter, const Tensor& stacked) const {
  return stacked.slice_rows(adapter.first_rank, adapters_->experts * adapter.rank);
}

Tensor AdapterCall::weight_of(const Adapter& adapter) const {
  return pass_->weights[weight_].matrix(rows_).slice_rows(adapter.first_output, adapter.outputs);
}

Tensor AdapterCall::joined_b() const {
  Weights& weights = pass_->weights;
  if (adapters_->joined_b == nullptr) return weights.value(adapters_->each[0].b);
  return weights.derived(adapters_->joined_b, [&](const Tensor& joined) {
    for (const Adapter& adapter : adapters_->each) {
      const Tensor own = adapter.ranks_of(joined).slice_rows(adapter.first_output, adapter.outputs);
      weights.backend().run(ops::Copy{weights.value(adapter.b), own});
    }
  });
}

Tensor AdapterCall::gains() const {
  Weights& weights = pass_->weights;
  Backend& backend = weights.backend();
  return weights.derived(adapters_->gains, [&](const Tensor& all) {
    for (const Adapter& adapter : adapters_->each) {
      const Tensor a = a_of(adapter, weights.value(adapters_->a));
      const ops::AdaptedNorms norms{.weight = weight_of(adapter),
                                    .b = weights.value(adapter.b),
                                    .weight_a = rows_.fixed(DType::kF32, adapter.outputs, a.rows),
                                    .gram = rows_.fixed(DType::kF32, a.rows, a.rows),
                                    .squares = rows_.fixed(DType::kF32, 1, adapter.outputs),
                                    .scale = adapter.scale};
      backend.run(ops::Matmul{.a = norms.weight, .b = a, .out = norms.weight_a});
      backend.run(ops::Matmul{.a = a, .b = a, .out = norms.gram});
      backend.run(norms);
      if (a.cols < adapters_->all_inputs) pass_->groups().tp->run(comm::AllReduce{norms.squares});
      const Tensor own = adapter.outputs_of(all);
      backend.run(ops::DoraGains{weights.value(adapter.magnitudes), norms.squares,
                                 own.slice_rows(0, 1), own.slice_rows(1, 1)});
    }
  });
}

// A value's place in the mask is its token's in the step and its column's in the whole input, so no
// layout changes it.
ops::Dropout AdapterCall::dropout(const Adapter& adapter, const Tensor& in,
                                  const Tensor& out) const {
  const auto [key, first_token] = pass_->dropout.value_or(DropoutDraw());
  const int64_t first = first_token + rows_.first;
  const int64_t pitch = adapters_->all_inputs;
  return {
      in,   out, key.with(adapter.mask), adapters_->dropout, first * pitch + adapters_->first_input,
      pitch};
}

Tensor AdapterCall::input_of(const Adapter& adapter, const Tensor& x) const {
  if (!drops()) return x;
  Tensor dropped = rows_.matrix(x.cols);
  rows_.run(dropout(adapter, x, dropped));
  return dropped;
}

void AdapterCall::run(ops::Matmul op) const {
  op.groups = groups_;
  rows_.run(std::move(op));
}

void AdapterCall::run(ops::FusedMatmul op) const {
  op.matmul.groups = groups_;
  pass_->weights[weight_].multiply(rows_, std::move(op));
}

void AdapterCall::run(const ops::Epilogue& op) const {
  ops::visit_epilogue(op, [&](const auto& part) { rows_.run(part); });
}

}  // namespace weft
