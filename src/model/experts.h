#pragma once

#include <optional>

#include "model/dispatch.h"
#include "model/mlp.h"

namespace weft {

// A mixture of experts: each token goes through the k that its router scores highest, and through
// the shared expert if there is one.
class Experts {
 public:
  struct Saved {
    Linear::Saved router;
    ops::Route route;
    std::optional<Dispatch> dispatch;
    Mlp::Saved routed, shared;
    Tensor outputs;  // [tokens * k, width], sorted by expert.
    Linear::Saved gate_linear;
    Tensor shared_output;
    Tensor gate_logit, gate;  // fp32 [tokens, 1]
  };

  explicit Experts(const Builder& builder);

  // x: [tokens, width] -> this rank's share of [tokens, width]
  Tensor forward(const Step& step, const Tensor& x, Saved& saved) const;
  Tensor backward(const Step& step, const Tensor& grad, Saved saved) const;

 private:
  Step copies(const Step& step) const {
    return step.over(step.tokens * config_.chosen, step.capacity * config_.chosen);
  }
  ops::Route route(const Step& step, const Tensor& logits) const;
  void add_shared(const Step& step, const Tensor& x, const Tensor& y, Saved& saved) const;
  void shared_backward(const Step& step, const Tensor& grad, const Tensor& grad_x,
                       Saved& saved) const;

  ExpertsConfig config_;
  Linear router_;
  Mlp routed_;  // This rank's experts.
  std::optional<Mlp> shared_;
  std::optional<Linear> shared_gate_;
};

}  // namespace weft
