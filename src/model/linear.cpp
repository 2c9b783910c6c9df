#include "model/linear.h"

namespace weft {
namespace {

using enum ops::Product;
using Split = LinearSpec::Split;

// This rank's share of a module's outputs and inputs.
struct Share {
  int64_t all_outputs = 0, outputs = 0;
  std::vector<std::pair<int64_t, int64_t>> output_runs;  // First, count.
  int64_t first_input, inputs;

  Share(const LinearSpec& spec, const LinearSpec::Module& module, const Place& place) {
    const auto share = [&](Split along, int64_t all) {
      const int64_t count = spec.split == along ? all / place.layout.tp : all;
      return std::pair(spec.split == along ? place.tp() * count : 0, count);
    };
    std::tie(first_input, inputs) = share(Split::kInputs, spec.inputs);
    for (const int64_t part : module.parts) {
      const auto [first, count] = share(Split::kOutputs, part);
      output_runs.emplace_back(all_outputs + first, count);
      all_outputs += part;
      outputs += count;
    }
  }

  // Adds this rank's rows of a weight that has one for each output.
  void add_rows(Parameter& to, const Weight& weight, int64_t col, int64_t cols) const {
    for (const auto& [first, count] : output_runs)
      to.pieces.push_back({weight, first, col, count, cols});
    to.rows += outputs;
    to.cols = cols;
  }
};

}  // namespace

Linear::Linear(const Builder& builder, const LinearSpec& spec)
    : adds_bias_(spec.split != Split::kInputs || builder.place.tp() == 0) {
  const ModelConfig& config = builder.config;
  const Lora& lora = builder.lora;
  const auto split_if = [&](bool split) { return split ? Spread::kSplit : Spread::kPartial; };
  Parameter weight{
      .rows = 0,
      .stddev = spec.split == Split::kInputs ? config.output_init_stddev : config.init_stddev,
      .spread = split_if(spec.split != Split::kNone),
      .is_expert = spec.experts > 0};
  Parameter bias{.spread = spec.split == Split::kOutputs ? Spread::kSplit : Spread::kCopied};
  // A's variance is that of PEFT's uniform start, and B starts at zero.
  Parameter a{.rows = 0,
              .stddev = 1 / std::sqrt(3.0F * spec.inputs),
              .spread = split_if(spec.split == Split::kInputs),
              .is_adapter = true};
  for (const LinearSpec::Module& module : spec.modules) {
    const std::string name = builder.prefix + module.name;
    const Share share(spec, module, builder.place);
    if (spec.experts == 0 && spec.split != Split::kNone && lora.adapts(name)) {
      a.pieces.push_back({{Lora::weight_name(name, 'A'), lora.rank, spec.inputs},
                          0,
                          share.first_input,
                          lora.rank,
                          share.inputs});
      a.rows += lora.rank;
      a.cols = share.inputs;
      Parameter b{.rows = 0, .spread = split_if(spec.split == Split::kOutputs), .is_adapter = true};
      share.add_rows(b, {Lora::weight_name(name, 'B'), share.all_outputs, lora.rank}, 0, lora.rank);
      adapters_.push_back({weight.rows, share.outputs, builder.add(std::move(b))});
    }
    share.add_rows(
        weight, {name + ".weight", share.all_outputs, spec.inputs, false, config.names.transposed},
        share.first_input, share.inputs);
    for (const auto& [first, count] : share.output_runs) {
      bias.pieces.push_back({{name + ".bias", 1, share.all_outputs, true}, 0, first, 1, count});
      bias.cols += count;
    }
  }
  outputs_ = weight.rows / std::max<int64_t>(spec.experts, 1);
  weight_ = builder.add(std::move(weight));
  if (spec.bias) bias_ = builder.add(std::move(bias));
  if (!adapters_.empty()) {
    a_ = builder.add(std::move(a));
    adapter_scale_ = lora.scale();
  }
}

Tensor Linear::thin_of(const Tensor& thin, const Adapter& adapter) const {
  return thin.slice_cols((&adapter - adapters_.data()) * adapter.b->cols, adapter.b->cols);
}

void Linear::remember(const Step& step, const Tensor& x, Saved& saved) const {
  if (learns()) saved.in = x;
  if (a_ == nullptr) return;
  saved.thin = step.rows(a_->rows);
  step.run(ops::Matmul{.a = x, .b = a_->value, .out = saved.thin, .scale = adapter_scale_});
}

Tensor Linear::forward(const Step& step, const Tensor& x, Saved& saved) const {
  remember(step, x, saved);
  Tensor y = step.rows(outputs_);
  step.run(ops::Matmul{.a = x,
                       .b = weight_->value,
                       .out = y,
                       .bias = bias_ != nullptr && adds_bias_ ? bias_->value : Tensor(),
                       .groups = saved.groups});
  for (const Adapter& adapter : adapters_) {
    step.run(ops::Matmul{.a = thin_of(saved.thin, adapter),
                         .b = adapter.b->value,
                         .out = y.slice_cols(adapter.first_output, adapter.outputs),
                         .accumulate = true});
  }
  return y;
}

Tensor Linear::input_gradient(const Step& step, const Tensor& grad, Saved& saved,
                              const Tensor& into) const {
  Tensor grad_x = into ? into : step.rows(weight_->cols);
  step.run(ops::Matmul{.form = kAB,
                       .a = grad,
                       .b = weight_->value,
                       .out = grad_x,
                       .groups = saved.groups,
                       .accumulate = static_cast<bool>(into)});
  for (const Adapter& adapter : adapters_) {
    const Tensor own = grad.slice_cols(adapter.first_output, adapter.outputs);
    const Tensor thin = thin_of(saved.thin, adapter);
    step.run(
        ops::Matmul{.form = kAtB, .a = own, .b = thin, .out = adapter.b->grad, .accumulate = true});
    step.run(ops::Matmul{
        .form = kAB, .a = own, .b = adapter.b->value, .out = thin, .scale = adapter_scale_});
  }
  if (a_ != nullptr) {
    step.run(ops::Matmul{
        .form = kAB, .a = saved.thin, .b = a_->value, .out = grad_x, .accumulate = true});
  }
  return grad_x;
}

void Linear::parameter_gradients(const Step& step, const Gradient& grad, const Saved& saved) const {
  const auto add_product = [&](const Tensor& grad_out, const Tensor& total) {
    step.run(ops::Matmul{.form = kAtB,
                         .a = grad_out,
                         .b = saved.in,
                         .out = total,
                         .groups = saved.groups,
                         .accumulate = true});
  };
  if (!weight_->frozen) add_product(grad.values, weight_->grad);
  if (a_ != nullptr) add_product(saved.thin, a_->grad);
  if (!learns_bias()) return;
  if (grad.column_sums) {
    step.run(ops::Copy{grad.column_sums, bias_->grad, true});
  } else {
    step.run(ops::ColumnSum{grad.values, bias_->grad});
  }
}

Tensor Linear::backward(const Step& step, const Gradient& grad, Saved saved,
                        const Tensor& into) const {
  Tensor grad_x = input_gradient(step, grad.values, saved, into);
  parameter_gradients(step, grad, saved);
  return grad_x;
}

}  // namespace weft
