#pragma once

#include "model/attention.h"
#include "model/experts.h"
#include "model/norm.h"

namespace weft {

// x += attention(norm(x)); x += mlp(norm(x))
class Block {
 public:
  struct Saved {
    Norm::Saved attention_norm, mlp_norm;
    Attention::Saved attention;
    Mlp::Saved mlp;
    Experts::Saved experts;
  };

  Block(const Builder& builder, int64_t layer, const Tensor& angles);

  Stream forward(const Step& step, Stream x, Saved& saved) const;
  Gradient backward(const Step& step, Gradient grad, Saved saved) const;

  const Unit& unit() const { return unit_; }

 private:
  // Up to the MLP's input.
  Tensor attend(const Step& step, Stream x, Saved& saved) const;
  void recompute(const Step& step, Saved& saved) const;
  // An adapter's thin gradient isn't worth keeping the MLP's input for, which one pass gives again.
  bool renormalizes() const { return mlp_ && mlp_->has_adapted_input(); }

  std::string name_;
  const Unit& unit_;
  Norm attention_norm_, mlp_norm_;
  Attention attention_;
  std::optional<Mlp> mlp_;  // One of these two.
  std::optional<Experts> experts_;
};

}  // namespace weft
