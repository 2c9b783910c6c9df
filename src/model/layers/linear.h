#pragma once

#include "model/layers/adapter_call.h"
#include "model/layers/saved_outputs.h"

namespace weft {

// y = x Wᵀ + b, and the adapters' share if it has any.
class Linear {
 public:
  Linear(const Builder& builder, const LinearSpec& spec);
  // Of one module.
  Linear(const Builder& builder, const std::string& name, int64_t inputs, int64_t outputs,
         LinearSpec::Split split, bool bias = false)
      : Linear(builder, {{{name, {outputs}}}, inputs, split, bias}) {}

  // [tokens, inputs] -> [tokens, outputs], of each this rank's share.
  Var operator()(const Var& input) const;

  int64_t outputs() const { return outputs_; }
  // Whether it is frozen, and has parameters beside it that are trained.
  bool is_adapted() const { return adapters_ || saved_rows_; }
  bool has_bias() const { return bias_ != nullptr; }
  bool learns_bias() const { return bias_ != nullptr && !bias_->frozen; }

 private:
  friend class LinearCall;

  Adapters adapters_;
  int64_t outputs_;
  const Parameter* weight_;
  const Parameter* bias_ = nullptr;
  SavedOutputs saved_rows_, saved_biases_;
  bool adds_bias_;  // Of partial sums, only one rank's has it.
  bool fp32_output_;
};

// One use of a linear layer, in the steps of its forward and backward, so that an MLP can put its
// activation into the same kernels. It holds what the backward needs, but for the plain input.
class LinearCall {
 public:
  // `groups` is for experts, as ops::Matmul has it.
  LinearCall(const Linear& linear, const Var& x, Tensor groups = {});

  // Whether x and the gradient are converted for the matmuls just as they are given.
  bool takes_converted() const { return converts() && !(adapters_ && adapters_->has_dora()); }
  // Room for a converted value. A caller that asks for the input's or the gradient's fills it too.
  ops::Rounding rounding(Role role);

  // Whether parameter_gradients() reads x, and whether it may read what prepare() made of x.
  bool needs_input() const { return linear_->is_adapted() || (learns() && !converts()); }
  bool needs_preparing() const { return linear_->is_adapted() || converts(); }
  // Whether the backward reads the gradient itself, beside what it was converted to.
  bool needs_gradient() const { return linear_->is_adapted() || linear_->learns_bias(); }
  // Whether it can use Gradient::column_sums. Experts' biases need a sum for each group instead.
  bool wants_column_sums() const { return linear_->learns_bias() && !groups_; }

  // The forward: all that is done to x first, and then the matmul that this returns.
  ops::Matmul prepare(const Tensor& x);
  void multiply(ops::Matmul matmul, const Tensor& out, const ops::Epilogue& epilogue = {}) const;

  // The backward: all that is done to the gradient first, and then the other two in either order.
  ops::Matmul prepare_backward(const Tensor& grad);
  void input_gradient(const Tensor& grad, ops::Matmul matmul, const Tensor& out,
                      const ops::Epilogue& epilogue = {});
  void parameter_gradients(const Gradient& grad, const Tensor& x) const;
  // The first two of those.
  void add_input_gradient(const Tensor& grad, GradientSlot& to_x);

 private:
  const DeviceParameter& weight() const { return pass_->weights[linear_->weight_]; }
  bool converts() const { return weight().converts_operands(); }
  bool learns() const { return !linear_->weight_->frozen; }
  // Converts `values`, unless the caller has, and keeps only what the weight's gradient needs.
  Operand operand(const Tensor& values, Role role);
  ops::Quantized& converted(Role role) {
    return role == Role::kInput ? converted_x_ : converted_grad_;
  }
  void run(ops::Matmul op, const ops::Epilogue& epilogue = {}) const;

  const Linear* linear_;
  const Pass* pass_;
  Rows rows_;
  Tensor groups_;
  std::optional<AdapterCall> adapters_;
  ops::Quantized converted_x_, converted_grad_;  // See Operand.
};

}  // namespace weft
