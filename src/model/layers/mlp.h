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
// activation runs inside the matmuls' kernels, and its result is computed again and not saved.
class Mlp {
 public:
  Mlp(const Builder& builder, const MlpSpec& spec) : Mlp(builder, spec, {""}, {}) {}
  // This rank's experts, which run as one. Their names begin with `prefixes`.
  Mlp(const Builder& builder, const MlpSpec& spec, const std::vector<std::string>& prefixes,
      const Routing& routing);

  Var operator()(const Var& x) const;
  // The part between gather_tokens() and sum_over_ranks(). `groups` is for experts.
  Var partial(const Var& x, const Tensor& groups = {}) const { return apply(x, x.saved(), groups); }

 private:
  Var apply(const Var& x, SavedValue input, const Tensor& groups) const;
  void backward(const Rows& rows, LinearCall& up, LinearCall& down, const Gradient& grad,
                const Operand& preactivation, const SavedValue& input, GradientSlot& to_x) const;

  ops::Nonlinearity activation_;
  int64_t intermediate_;  // This rank's.
  Linear up_, down_;
};

}  // namespace weft
