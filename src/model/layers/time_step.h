#pragma once

#include "model/builder.h"
#include "model/tape/var.h"

namespace weft {

// How much each recurrent head forgets and takes in at each token. See ops::TimeStep.
class TimeStep {
 public:
  struct Result {
    Var log_decay, beta;  // fp32 [tokens, this rank's heads]
  };

  // The weights' names begin with `prefix`.
  TimeStep(const Builder& builder, const std::string& prefix, int64_t heads, float least = 0,
           float most = INFINITY);

  Result operator()(const Var& step_logits, const std::optional<Var>& beta_logits = {}) const;

 private:
  ops::TimeStep op(const Pass& pass, Tensor step_logits, Tensor beta_logits) const;

  const Parameter* bias_;
  const Parameter* log_rates_;
  float least_, most_;
};

}  // namespace weft
