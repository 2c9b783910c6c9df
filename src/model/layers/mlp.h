#pragma once

#include "model/layers/linear.h"

namespace weft {

struct MlpSpec {
  struct Names {
    std::vector<std::string> up;  // {gate, up}, or one name if they are joined or there is no gate.
    std::string down;

    // As Llama has them.
    static Names under(const std::string& prefix) {
      return {{prefix + "gate_proj", prefix + "up_proj"}, prefix + "down_proj"};
    }
    bool operator==(const Names&) const = default;
  };

  int64_t intermediate = 0;
  ops::Nonlinearity activation = ops::Nonlinearity::kSilu;
  bool bias = false;
  Names names = Names::under("mlp.");
  bool joined = false;  // The one module of names.up has the outputs [gate | up].
  int64_t width = 0;    // Of its inputs and outputs, or 0 for the model's width.

  bool operator==(const MlpSpec&) const = default;
};

// down(f(gate(x)) * up(x)), or down(f(up(x))). It is one function on the tape, because its
// activation runs inside the matmuls' kernels, and the backward needs only as much as went into
// that.
class Mlp {
 public:
  Mlp(const Builder& builder, const MlpSpec& spec) : Mlp(builder, spec, {""}, {}) {}
  // This rank's experts, which run as one. Their names begin with `prefixes`.
  Mlp(const Builder& builder, const MlpSpec& spec, const std::vector<std::string>& prefixes,
      const Routing& routing);

  Var operator()(const Var& x) const;
  // The part between gather_tokens() and sum_over_ranks(). `groups` is for experts, whose backward
  // gives `to_dots` the dot product of each row of the result with its gradient: fp32 [rows, 1].
  Var partial(const Var& x, const Tensor& groups = {}, const Slot& to_dots = {}) const {
    return apply(x, x.saved(), groups, to_dots);
  }
  // Those equal the hidden values' own, unless a bias comes between. Experts never run in fp8.
  bool can_give_dots() const { return !down_.has_bias(); }

 private:
  // For the backward: either the first, or in fp8 the others.
  struct Saved {
    Tensor preactivation;  // [tokens, gate | up], or [tokens, gate | hidden]
    ops::Quantized slopes;
    Tensor hidden;  // Only for an adapter.
  };

  Var apply(const Var& x, SavedValue input, const Tensor& groups = {},
            const Slot& to_dots = {}) const;
  bool hidden_replaces_up() const {
    return ops::result_replaces_up(activation_, up_.outputs() > intermediate_);
  }
  Tensor second_half(const Tensor& both) const {
    return both.slice_cols(intermediate_, intermediate_);
  }
  // `result` may be absent. A backward does all but the gradients of `up`'s parameters, and returns
  // that of its output.
  Saved forward(const Var& x, LinearCall& up, LinearCall& down, const Tensor& result) const;
  Gradient backward(const Rows& rows, LinearCall& up, LinearCall& down, const Gradient& grad,
                    const Saved& saved, GradientSlot& to_x, const Slot& to_dots) const;
  Saved forward_in_fp8(const Var& x, LinearCall& up, LinearCall& down, const Tensor& result) const;
  Gradient backward_in_fp8(const Rows& rows, LinearCall& up, LinearCall& down, const Gradient& grad,
                           const Saved& saved, GradientSlot& to_x) const;

  ops::Nonlinearity activation_;
  int64_t intermediate_;  // This rank's.
  Linear up_, down_;
};

}  // namespace weft
