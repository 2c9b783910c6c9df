#pragma once

#include "model/builder.h"
#include "model/step.h"

namespace weft {

// The way from the residual stream into a layer: add the last update, normalize, and gather.
class Norm {
 public:
  struct Saved {
    Tensor in;  // The stream, with its update added.
    Tensor stats;
  };

  Norm(const Builder& builder, const std::string& name);

  // -> [tokens, width]
  Tensor forward(const Step& step, const Stream& x, Saved& saved) const;
  // From the layer's partial gradient, and the one that went around it, to the stream's.
  // `for_bias` says that the layer before would like the column sums.
  Gradient backward(const Step& step, const Tensor& partial, const Tensor& around,
                    const Saved& saved, bool for_bias) const;

 private:
  std::string name_;
  ops::NormKind kind_;
  float eps_;
  const Parameter* weight_;
  const Parameter* bias_ = nullptr;
};

}  // namespace weft
