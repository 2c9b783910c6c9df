#pragma once

#include "model/layers/linear_spec.h"
#include "model/pass.h"

namespace weft {

// The LoRA adapters of a linear layer's modules, which add scale · (x Aᵀ) Bᵀ to its result. They
// run as one: the A's are stacked, and the B's lie along a diagonal.
class Adapters {
 public:
  // For the modules that --lora-targets names, which may be none.
  Adapters(const Builder& builder, const LinearSpec& spec);

  explicit operator bool() const { return !adapters_.empty(); }

  // scale · x Aᵀ: [tokens, adapters * rank]
  Tensor project(const Weights& weights, const Rows& rows, const Tensor& x) const;
  // [outputs, adapters * rank]
  Tensor joined_b(const Weights& weights, const Rows& rows) const;
  const Parameter* a() const { return a_; }

  // Adds to the B's gradients, and turns `low_rank`, from project(), into the gradient of x Aᵀ.
  void backward_b(const Weights& weights, const Rows& rows, const Tensor& grad,
                  const Tensor& low_rank) const;
  void backward_a(const Weights& weights, const Rows& rows, const Tensor& grad_low_rank,
                  const Tensor& x) const;

 private:
  struct Adapter {
    int64_t first_output, first_rank;
    const Parameter* b;  // [outputs, rank]
  };

  float scale_ = 0;
  int64_t outputs_ = 0;
  std::vector<Adapter> adapters_;
  const Parameter* a_ = nullptr;  // [adapters * rank, inputs]
};

}  // namespace weft
