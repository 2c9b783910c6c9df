#include "model/layers/linear.h"

#include "model/tape/shapes.h"

namespace weft {

Linear::Linear(const Builder& builder, const LinearSpec& spec)
    : adapters_(builder, spec),
      adds_bias_(spec.split != LinearSpec::Split::kInputs || builder.place.tp() == 0),
      fp32_output_(spec.fp32_output) {
  using enum LinearSpec::Split;
  const ModelConfig& config = builder.config;
  const Weight::Form form = config.transposed ? Weight::Form::kTransposed : Weight::Form::kMatrix;
  Parameter weight{.rows = 0,
                   .stddev = spec.split == kInputs ? config.output_init_stddev : config.init_stddev,
                   .placement = spec.split == kNone ? spec.unsplit : Placement::kSplit,
                   .is_expert = spec.routing.experts > 0,
                   .is_projection = spec.is_projection(),
                   .may_be_packed = !spec.is_router,
                   .is_read_as_matrix = builder.lora.dora};
  // After a row-parallel layer, every rank has the whole gradient.
  Parameter bias{.placement = spec.split == kInputs ? Placement::kReplicated : weight.placement,
                 .is_expert = weight.is_expert};
  weight.pieces.reserve(spec.modules.size());
  for (const LinearSpec::Module& module : spec.modules) {
    const std::string name = builder.prefix + module.name;
    const ModuleShare share(spec, module, builder.place);
    share.add_rows(weight, {name + ".weight", share.all_outputs, spec.inputs, form},
                   share.first_input, share.inputs);
    if (spec.bias) share.add_biases(bias, name);
  }
  outputs_ = weight.is_expert ? weight.rows / (spec.routing.experts / builder.place.layout.ep)
                              : weight.rows;
  builder.description.matmul_weights +=
      static_cast<double>(outputs_) * static_cast<double>(weight.cols) *
      static_cast<double>(weight.is_expert ? spec.routing.chosen : 1);
  bias.rows = weight.rows / outputs_;  // One for each expert.
  bias.cols = outputs_;
  saved_rows_ = {builder, weight};
  saved_biases_ = {builder, bias};
  if (saved_rows_) weight.is_projection = false;  // A format's own copy would lack those rows.
  weight_ = builder.add(std::move(weight));
  if (spec.bias) bias_ = builder.add(std::move(bias));
}

Var Linear::operator()(const Var& input) const {
  const Var x = contiguous(input);
  const Rows& rows = x.rows();
  LinearCall call(*this, x);
  Var y = x.with(rows.matrix(outputs_, fp32_output_ ? DType::kF32 : rows.dtype));
  call.multiply(call.prepare(x.value()), y.value());
  y.gradient()->wants_column_sums = learns_bias();
  y.on_backward(Saves::kValues, [call, rows, saved = call.needs_input() ? x.value() : Tensor(),
                                 to_x = x.gradient()](Gradient grad) mutable {
    if (grad.values.dtype != rows.dtype) grad.values = rows.copy_of(grad.values, rows.dtype);
    call.add_input_gradient(grad.values, *to_x);
    call.parameter_gradients(grad, saved);
  });
  return y;
}

LinearCall::LinearCall(const Linear& linear, const Var& x, Tensor groups)
    : linear_(&linear), pass_(&x.pass()), rows_(x.rows()), groups_(std::move(groups)) {
  if (linear.adapters_) adapters_.emplace(linear.adapters_, linear.weight_, x, groups_);
}

void LinearCall::run(ops::Matmul op, const ops::Epilogue& epilogue) const {
  op.groups = groups_;
  weight().multiply(rows_, {.matmul = std::move(op), .epilogue = epilogue});
}

ops::Rounding LinearCall::rounding(Role role) {
  if (role == Role::kSlopes) return weight().rounding(rows_, role, false);
  const bool has_backward = role == Role::kGradient || pass_->tape.records();
  ops::Rounding room = weight().rounding(rows_, role, learns() && has_backward);
  converted(role) = room.out;
  return room;
}

Operand LinearCall::operand(const Tensor& values, Role role) {
  ops::Quantized& kept = converted(role);
  if (converts() && !kept.values) rows_.run(ops::Quantize{values, rounding(role)});
  Operand whole{values, std::exchange(kept, {})};
  if (learns()) kept = {.transposed = whole.converted.transposed, .scale = whole.converted.scale};
  return whole;
}

ops::Matmul LinearCall::prepare(const Tensor& x) {
  linear_->saved_rows_.copy_into(weight().value, pass_->weights, rows_);
  ops::Matmul matmul = weight().forward(rows_, operand(x, Role::kInput));
  if (adapters_) adapters_->prepare(x, matmul);
  return matmul;
}

void LinearCall::multiply(ops::Matmul matmul, const Tensor& out,
                          const ops::Epilogue& epilogue) const {
  matmul.out = out;
  if (linear_->adds_bias_) {
    matmul.bias = pass_->weights.value(linear_->bias_);
    linear_->saved_biases_.copy_into(matmul.bias, pass_->weights, rows_);
  }
  if (adapters_) return adapters_->multiply(matmul, epilogue);
  run(std::move(matmul), epilogue);
}

ops::Matmul LinearCall::prepare_backward(const Tensor& grad) {
  linear_->saved_rows_.copy_into(weight().value, pass_->weights, rows_);
  return weight().input_gradient(
      rows_, operand(adapters_ ? adapters_->prepare_backward(grad) : grad, Role::kGradient));
}

void LinearCall::input_gradient(const Tensor& grad, ops::Matmul matmul, const Tensor& out,
                                const ops::Epilogue& epilogue) {
  matmul.out = out;
  if (adapters_) return adapters_->input_gradient(grad, matmul, epilogue);
  run(std::move(matmul), epilogue);
}

void LinearCall::add_input_gradient(const Tensor& grad, GradientSlot& to_x) {
  const Tensor so_far = to_x.take_to_add_to();
  ops::Matmul matmul = prepare_backward(grad);
  matmul.accumulate = static_cast<bool>(so_far);
  const Tensor out = so_far ? so_far : rows_.matrix(linear_->weight_->cols);
  input_gradient(grad, std::move(matmul), out);
  to_x.add({out});
}

void LinearCall::parameter_gradients(const Gradient& grad, const Tensor& x) const {
  if (learns()) {
    ops::Matmul matmul =
        weight().weight_gradient({grad.values, converted_grad_}, {x, converted_x_});
    matmul.out = weight().grad;
    matmul.accumulate = pass_->weights.must_add_to_grad(linear_->weight_);
    run(std::move(matmul));
  }
  if (adapters_) adapters_->gradient_of_a(x);
  linear_->saved_rows_.add_weight_gradients(pass_->weights, rows_, grad.values, x);
  linear_->saved_biases_.add_bias_gradients(pass_->weights, rows_, grad.values);
  if (!linear_->learns_bias()) return;
  const Tensor grad_bias = pass_->weights.grad(linear_->bias_);
  rows_.run(grad.column_sums ? ops::Op(ops::Copy{grad.column_sums, grad_bias, true})
                             : ops::Op(ops::ColumnSum{grad.values, grad_bias, groups_}));
}

}  // namespace weft
