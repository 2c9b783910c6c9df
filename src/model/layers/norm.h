#pragma once

#include "model/builder.h"
#include "model/tape/var.h"

namespace weft {

// RMSNorm or LayerNorm. If its input is a pending sum, the same kernel adds that up.
class Norm {
 public:
  // Of the residual stream.
  Norm(const Builder& builder, const std::string& name, const NormSpec& spec,
       const char* gain = ".weight")
      : Norm(builder, name, spec, builder.config.width, builder.on_stream(), gain) {}
  // Inside a tensor-parallel layer, where each rank has a part of the gradient.
  Norm(const Builder& builder, const std::string& name, const NormSpec& spec, int64_t width,
       Placement placement = Placement::kPartial, const char* gain = ".weight");

  Var operator()(const Var& input) const;

 private:
  // Returns the normalized sum of `terms`.
  Tensor normalize(const Pass& pass, const Rows& rows, const Var::Terms& terms,
                   Tensor& stats) const;

  std::string name_;
  NormSpec spec_;
  const Parameter* weight_;
  const Parameter* bias_ = nullptr;
};

}  // namespace weft
