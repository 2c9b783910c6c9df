#include "model/linear.h"

namespace weft {
namespace {

using enum ops::MatmulForm;
using Split = LinearSpec::Split;

// This rank's share of a module's outputs and inputs.
struct Share {
  int64_t all_outputs = 0, outputs = 0;
  std::vector<std::pair<int64_t, int64_t>> output_runs;  // First, count.
  int64_t first_input, inputs;

  Share(const LinearSpec& spec, const LinearSpec::Module& module, const MeshCoordinate& place) {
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

ops::Matmul fp8_product(const Tensor& a, const Tensor& a_scale, const Tensor& b,
                        const Tensor& b_scale) {
  return {.a = a, .b = b, .a_scale = a_scale, .b_scale = b_scale};
}

void run_product(const Step& step, ops::FusedMatmul op) {
  step.run(op.lora_a || op.epilogue.index() != 0 ? ops::Op(std::move(op)) : std::move(op.matmul));
}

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
  constexpr int64_t kStep = ops::Quantized::kDepthStep;
  weight.suits_fp8 = spec.experts == 0 && spec.split != Split::kNone && weight.rows % kStep == 0 &&
                     weight.cols % kStep == 0;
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

// [outputs, adapters * rank]: the B's along a diagonal, so that all the adapters are one product.
Tensor Linear::joined_adapters(const Step& step) const {
  if (adapters_[0].outputs == outputs_) return adapters_[0].b->value;
  Tensor joined = step.fixed(step.dtype, outputs_, a_->rows);
  step.run(ops::Fill{joined});
  for (const Adapter& adapter : adapters_) {
    step.run(ops::Copy{adapter.b->value,
                       thin_of(joined, adapter).slice_rows(adapter.first_output, adapter.outputs)});
  }
  return joined;
}

ops::Quantized Linear::quantize(const Step& step, ops::Quantize op, DType type) const {
  constexpr int64_t kStep = ops::Quantized::kDepthStep;
  op.keeps_in |= op.is_plain() || is_adapted();
  op.out = {.values = step.rows(op.in.cols, type), .scale = step.fixed(DType::kF32, 1, 1)};
  if (step.training && learns_weight()) {
    const Tensor room = step.fixed(type, op.in.cols, round_up(step.capacity, kStep));
    op.out.transposed = Tensor::over(room.memory, type, op.in.cols, round_up(step.tokens, kStep));
  }
  step.run(op);
  return op.out;
}

ops::Quantized Linear::remember(const Step& step, const Tensor& x, Saved& saved,
                                const ops::Pointwise& before) const {
  ops::Quantized narrow;
  if (in_fp8()) {
    narrow = quantize(step, {before, x, false, weight_->input_guess}, DType::kE4M3);
    saved.narrow_in = {.transposed = narrow.transposed, .scale = narrow.scale};
  }
  if (needs_input()) saved.in = x;
  if (is_adapted()) {
    saved.thin = step.rows(a_->rows);
    step.run(ops::Matmul{.a = x, .b = a_->value, .out = saved.thin, .scale = adapter_scale_});
  }
  return narrow;
}

Tensor Linear::forward(const Step& step, const Tensor& x, Saved& saved,
                       const Neighbours& next) const {
  const ops::Quantized narrow = remember(step, x, saved, next.before);
  const ops::Quantized& weight = weight_->fp8;
  ops::Matmul product = in_fp8()
                            ? fp8_product(narrow.values, narrow.scale, weight.values, weight.scale)
                            : ops::Matmul{.a = x, .b = weight_->value, .groups = saved.groups};
  product.out = next.out ? next.out : step.rows(outputs_);
  if (bias_ != nullptr && adds_bias_) product.bias = bias_->value;
  run_product(step,
              {product, saved.thin, is_adapted() ? joined_adapters(step) : Tensor(), next.after});
  return product.out;
}

Tensor Linear::input_gradient(const Step& step, const Gradient& grad, Saved& saved,
                              const Neighbours& next, bool accumulate) const {
  ops::Matmul product{.form = kAB, .a = grad.values, .b = weight_->value, .groups = saved.groups};
  if (in_fp8()) {
    const ops::Quantized narrow = quantize(
        step, {next.before, grad.values, learns_bias(), weight_->gradient_guess}, DType::kE5M2);
    saved.narrow_grad = {.transposed = narrow.transposed, .scale = narrow.scale};
    product = fp8_product(narrow.values, narrow.scale, weight_->fp8.transposed, weight_->fp8.scale);
  }
  product.out = next.out ? next.out : step.rows(weight_->cols);
  product.accumulate = accumulate;
  for (const Adapter& adapter : adapters_) {
    const Tensor own = grad.values.slice_cols(adapter.first_output, adapter.outputs);
    const Tensor thin = thin_of(saved.thin, adapter);
    step.run(
        ops::Matmul{.form = kAtB, .a = own, .b = thin, .out = adapter.b->grad, .accumulate = true});
    step.run(ops::Matmul{
        .form = kAB, .a = own, .b = adapter.b->value, .out = thin, .scale = adapter_scale_});
  }
  run_product(step, {product, saved.thin, is_adapted() ? a_->value : Tensor(), next.after, kAB});
  return product.out;
}

void Linear::parameter_gradients(const Step& step, const Gradient& grad, const Saved& saved) const {
  const auto add = [&](ops::Matmul product, const Parameter& to) {
    product.out = to.grad;
    product.accumulate = true;
    step.run(product);
  };
  const auto by_input = [&](const Tensor& grad_out) {
    return ops::Matmul{.form = kAtB, .a = grad_out, .b = saved.in, .groups = saved.groups};
  };
  const ops::Quantized &narrow_grad = saved.narrow_grad, &narrow_in = saved.narrow_in;
  if (learns_weight()) {
    add(in_fp8() ? fp8_product(narrow_grad.transposed, narrow_grad.scale, narrow_in.transposed,
                               narrow_in.scale)
                 : by_input(grad.values),
        *weight_);
  }
  if (is_adapted()) add(by_input(saved.thin), *a_);
  if (!learns_bias()) return;
  if (grad.column_sums) {
    step.run(ops::Copy{grad.column_sums, bias_->grad, true});
  } else {
    step.run(ops::ColumnSum{grad.values, bias_->grad});
  }
}

Tensor Linear::backward(const Step& step, const Gradient& grad, Saved saved,
                        const Tensor& into) const {
  Tensor grad_x = input_gradient(step, grad, saved, {.out = into}, static_cast<bool>(into));
  parameter_gradients(step, grad, saved);
  return grad_x;
}

}  // namespace weft
