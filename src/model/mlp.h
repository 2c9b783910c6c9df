#pragma once

#include "model/linear.h"

namespace weft {

// down(f(gate(x)) * up(x)), or down(f(up(x))): one MLP, or a row of experts that run as one.
class Mlp {
 public:
  struct Saved {
    Linear::Saved up, down;
    Tensor inner;  // [tokens, gate | up]. What the activation makes of it is computed again.
  };

  Mlp(const Builder& builder, const MlpNames& names, int64_t inner);
  // The experts whose names begin with `prefixes`.
  Mlp(const Builder& builder, const MlpNames& names, int64_t inner,
      const std::vector<std::string>& prefixes, int64_t experts);

  // x: [tokens, width] -> this rank's share of [tokens, width]. `groups` is for experts.
  Tensor forward(const Step& step, const Tensor& x, Saved& saved, const Tensor& groups = {}) const;
  // Only what backward() needs.
  void replay(const Step& step, const Tensor& x, Saved& saved) const;
  Tensor backward(const Step& step, const Gradient& grad, Saved saved,
                  const Tensor& into = {}) const;

  bool has_adapted_input() const { return up_.is_adapted(); }
  bool learns_output_bias() const { return down_.learns_bias(); }

 private:
  // Gives the hidden values, or their room and in `left` the activation that is still to fill it.
  Tensor expand(const Step& step, const Tensor& x, Saved& saved, ops::Pointwise& left) const;

  ops::Nonlinearity activation_;
  int64_t hidden_;  // This rank's.
  Linear up_, down_;
};

}  // namespace weft
