#pragma once

#include "model/layers/mlp.h"
#include "model/layers/router.h"

namespace weft {

struct ExpertsSpec {
  RouterSpec router;
  std::string prefix = "mlp.experts";  // Followed by ".N.", and then by `expert`'s names.
  MlpSpec expert = {.names = MlpSpec::Names::under("")};
  std::optional<MlpSpec> shared;
  std::string shared_gate;  // If not empty, the module whose sigmoid weighs the shared expert.
  // If `expert` has a width of its own, the modules that project to it and back.
  std::string to_latent, from_latent;

  bool operator==(const ExpertsSpec&) const = default;
};

// A mixture of experts: each token goes through the k that its router scores highest, and through
// the shared expert if there is one.
class Experts {
 public:
  Experts(const Builder& builder, const ExpertsSpec& spec);

  Var operator()(const Var& x) const;
  // Of the routed experts alone, whose router reads `scored`.
  Var operator()(const Var& x, const Var& scored) const;

 private:
  // Both lie between gather_tokens() and sum_over_ranks().
  Var routed(const Var& x, const Var& scored) const;
  Var partial(const Var& x) const;

  Router router_;
  Mlp experts_;  // This rank's.
  std::optional<Mlp> shared_;
  std::optional<Linear> shared_gate_, to_latent_, from_latent_;
};

}  // namespace weft
