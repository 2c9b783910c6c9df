#pragma once

#include "model/builder.h"
#include "model/step.h"

namespace weft {

struct LinearSpec {
  // One stored module. Its outputs come in parts, such as GPT-2's q, k and v, that are each shared
  // out among the tensor-parallel ranks.
  struct Module {
    std::string name;
    std::vector<int64_t> parts;
  };
  enum class Split : uint8_t {
    kOutputs,
    kInputs,  // The result is a partial sum, to be reduced.
    kNone,
  };

  std::vector<Module> modules;  // Stacked into one product.
  int64_t inputs = 0;
  Split split = Split::kNone;
  bool bias = false;
  int64_t experts = 0;  // If not 0, the modules are those of so many experts, one after another.
};

// y = x Wᵀ + b, and the adapters' share if it has any.
class Linear {
 public:
  struct Saved {
    Tensor in;      // [tokens, inputs]
    Tensor thin;    // [tokens, adapters * rank]: x Aᵀ, and later its gradient.
    Tensor groups;  // For experts: as ops::Matmul has it.
    ops::Quantized narrow_in, narrow_grad;  // In fp8: the transposes, for the weight's gradient.
  };
  // The activations next to a product, which share its passes over memory.
  struct Neighbours {
    ops::Pointwise before;  // Computes the operand. For fp8 alone, where it joins the rounding.
    ops::Pointwise after;   // Reads `out`.
    Tensor out;             // Where the result goes, if that matters.
  };

  Linear(const Builder& builder, const LinearSpec& spec);

  // x: [tokens, inputs] -> [tokens, outputs]
  Tensor forward(const Step& step, const Tensor& x, Saved& saved,
                 const Neighbours& next = {}) const;
  // All of forward() but the result. In fp8, it gives the rounded x.
  ops::Quantized remember(const Step& step, const Tensor& x, Saved& saved,
                          const ops::Pointwise& before = {}) const;

  // Returns x's gradient, added to `into` if that is given, and adds to the parameters'.
  Tensor backward(const Step& step, const Gradient& grad, Saved saved,
                  const Tensor& into = {}) const;
  // Its two halves, in order. Only the second needs saved.in.
  Tensor input_gradient(const Step& step, const Gradient& grad, Saved& saved,
                        const Neighbours& next, bool accumulate = false) const;
  void parameter_gradients(const Step& step, const Gradient& grad, const Saved& saved) const;

  int64_t outputs() const { return outputs_; }
  bool in_fp8() const { return static_cast<bool>(weight_->guess); }
  bool learns_weight() const { return !weight_->frozen; }
  bool needs_input() const {
    return is_adapted() || (learns_weight() && !in_fp8());
  }  // As saved.in.
  bool learns_bias() const { return bias_ != nullptr && !bias_->frozen; }
  bool is_adapted() const { return a_ != nullptr; }

 private:
  struct Adapter {
    int64_t first_output, outputs;
    const Parameter* b;  // [outputs, rank]
  };
  Tensor thin_of(const Tensor& thin, const Adapter& adapter) const;
  Tensor joined_adapters(const Step& step) const;
  ops::Quantized quantize(const Step& step, ops::Quantize op, DType type) const;

  int64_t outputs_;
  const Parameter* weight_;
  const Parameter* bias_ = nullptr;
  bool adds_bias_;                // Of partial sums, only one rank's has it.
  const Parameter* a_ = nullptr;  // [adapters * rank, inputs]: all the A's, as one product.
  std::vector<Adapter> adapters_;
  float adapter_scale_ = 0;
};

}  // namespace weft
