#include "model/layers/adapters.h"

namespace weft {

Adapters::Adapters(const Builder& builder, const LinearSpec& spec) {
  const Lora& lora = builder.lora;
  if (lora.rank == 0 || !spec.is_projection()) return;
  scale_ = lora.scale();
  // A's variance is that of PEFT's uniform start, and B starts at zero.
  Parameter a{.rows = 0,
              .stddev = 1 / std::sqrt(3.0F * spec.inputs),
              .placement = spec.placement_if(LinearSpec::Split::kInputs),
              .is_adapter = true};
  for (const LinearSpec::Module& module : spec.modules) {
    const std::string name = builder.prefix + module.name;
    const ModuleShare share(spec, module, builder.place);
    if (lora.adapts(name)) {
      Parameter b{.rows = 0,
                  .placement = spec.placement_if(LinearSpec::Split::kOutputs),
                  .is_adapter = true};
      share.add_rows(b, {Lora::weight_name(name, 'B'), share.all_outputs, lora.rank}, 0, lora.rank);
      adapters_.push_back({outputs_, a.rows, builder.add(std::move(b))});
      const Weight whole_a{Lora::weight_name(name, 'A'), lora.rank, spec.inputs};
      a.pieces.push_back({whole_a, 0, share.first_input, lora.rank, share.inputs});
      a.rows += lora.rank;
      a.cols = share.inputs;
    }
    outputs_ += share.outputs;
  }
  if (!adapters_.empty()) a_ = builder.add(std::move(a));
}

Tensor Adapters::project(const Weights& weights, const Rows& rows, const Tensor& x) const {
  Tensor low_rank = rows.matrix(a_->rows);
  rows.run(ops::Matmul{.a = x, .b = weights.value(a_), .out = low_rank, .scale = scale_});
  return low_rank;
}

Tensor Adapters::joined_b(const Weights& weights, const Rows& rows) const {
  if (adapters_[0].b->rows == outputs_) return weights.value(adapters_[0].b);
  Tensor joined = rows.fixed(rows.dtype, outputs_, a_->rows);
  rows.run(ops::Fill{joined});
  for (const auto& [first_output, first_rank, b] : adapters_) {
    rows.run(ops::Copy{weights.value(b),
                       joined.slice_cols(first_rank, b->cols).slice_rows(first_output, b->rows)});
  }
  return joined;
}

void Adapters::backward_b(const Weights& weights, const Rows& rows, const Tensor& grad,
                          const Tensor& low_rank) const {
  using enum ops::MatmulForm;
  for (const auto& [first_output, first_rank, b] : adapters_) {
    const Tensor grad_own = grad.slice_cols(first_output, b->rows);
    const Tensor own = low_rank.slice_cols(first_rank, b->cols);
    rows.run(ops::Matmul{
        .form = kAtB, .a = grad_own, .b = own, .out = weights.grad(b), .accumulate = true});
    rows.run(ops::Matmul{
        .form = kAB, .a = grad_own, .b = weights.value(b), .out = own, .scale = scale_});
  }
}

void Adapters::backward_a(const Weights& weights, const Rows& rows, const Tensor& grad_low_rank,
                          const Tensor& x) const {
  rows.run(ops::Matmul{.form = ops::MatmulForm::kAtB,
                       .a = grad_low_rank,
                       .b = x,
                       .out = weights.grad(a_),
                       .accumulate = true});
}

}  // namespace weft
