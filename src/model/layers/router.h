#pragma once

#include "model/layers/linear.h"

namespace weft {

struct RouterSpec {
  Routing routing;
  ops::Scoring scoring = ops::Scoring::kSoftmax;
  bool normalize = false;  // A token's weights sum to 1,
  float scale = 1;         // and are then multiplied by this.
  // Experts come in groups, and a token's are all from its best few.
  int64_t expert_groups = 1, chosen_groups = 1;
  bool fp32_logits = false;
  std::string name = "mlp.gate";
  bool has_bias = false;  // In the logits.
  // If not empty, of vectors with a value for each expert. The first is added to the scores only to
  // choose, and the second multiplies the weights.
  std::string selection_bias, expert_scales;

  bool operator==(const RouterSpec&) const = default;
};

// Where a router has sent the tokens. Each has k copies, which are sorted by expert.
struct Routes {
  Var weights;                     // fp32 [tokens, k]
  Tensor places, sources, groups;  // As ops::Route has them.
};

class Router {
 public:
  Router(const Builder& builder, const RouterSpec& spec);

  // x: [tokens, width]
  Routes operator()(const Var& x) const;

 private:
  RouterSpec spec_;
  Linear score_;
  const Parameter* bias_ = nullptr;
  const Parameter* scales_ = nullptr;
};

// [tokens, width] -> [tokens * k, width], in the sorted order.
Var copies_by_expert(const Var& x, const Routes& routes);

// Each token's weighted sum of its rows of `copies`, which `places` gives if they are sorted. The
// backward overwrites `copies`. With `onto`, the sums are added to that, in place.
Var combine(const Var& copies, const Var& weights, const Tensor& places,
            const std::optional<Var>& onto = {});

// combine() with `routes` for experts whose backward can do without their results, which are k
// times as large as the tokens. It takes two steps. The first comes before the experts, and returns
// their `to_dots`, as Mlp::partial() has it.
Slot weights_gradient_from_dots(const Routes& routes);
Var combine_and_forget(const Var& copies, const Routes& routes);

}  // namespace weft
