#pragma once

#include "model/layers/adapters.h"
#include "model/tape/var.h"

namespace weft {

// The adapters' part in one use of a linear layer. With l = scale · (x Aᵀ) Bᵀ, the result is
//
//   under LoRA           x Wᵀ + l + bias
//   under DoRA           gains ⊙ (x Wᵀ + l) + bias
//   and with dropout     x Wᵀ + l + bias + (gains - 1) ⊙ (dropped(x) Wᵀ + l)
//
// where dropout also applies to the x in l. The gains get no gradient through the rows' norms. Each
// step is given the matmul by the frozen weight, as its format made it, and runs it if it is due.
class AdapterCall {
 public:
  AdapterCall(const Adapters& adapters, const Parameter* weight, const Var& x, Tensor groups);

  bool has_dora() const { return adapters_->gains != nullptr; }

  // The forward. The backward needs only the first step.
  void prepare(const Tensor& x, ops::Matmul frozen);
  void multiply(const ops::Matmul& frozen, const ops::Epilogue& epilogue) const;

  // The backward. The first comes before the others, and returns the gradient of x Wᵀ.
  Tensor prepare_backward(const Tensor& grad) const;
  void input_gradient(const Tensor& grad, const ops::Matmul& frozen, const ops::Epilogue& epilogue);
  void gradient_of_a(const Tensor& x) const;

 private:
  using Adapter = Adapters::Adapter;

  bool drops() const { return pass_->dropout.has_value(); }
  // The adapters, or one in their place if the same matmuls serve all.
  std::span<const Adapter> runs() const;
  Tensor a_of(const Adapter& adapter, const Tensor& stacked) const;
  Tensor weight_of(const Adapter& adapter) const;
  Tensor joined_b() const;
  void through_gains(const Tensor& grad) const;
  Tensor gains() const;
  Tensor excess() const { return gains().slice_rows(0, 1); }
  ops::Dropout dropout(const Adapter& adapter, const Tensor& in, const Tensor& out) const;
  Tensor input_of(const Adapter& adapter, const Tensor& x) const;
  void run(ops::Matmul op) const;
  void run(ops::FusedMatmul op) const;
  void run(const ops::Epilogue& op) const;

  const Adapters* adapters_;
  const Parameter* weight_;
  const Pass* pass_;
  Rows rows_;
  Tensor groups_;
  Tensor low_rank_;  // scale · x Aᵀ, and later the gradient of x Aᵀ: [tokens, ranks]
  Tensor ungained_;  // What DoRA's gains multiply, and later its gradient: [tokens, outputs]
};

}  // namespace weft
