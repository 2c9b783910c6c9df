#pragma once

#include "model/builder.h"
#include "model/pass.h"

namespace weft {

// Where --modules-to-save names only some of a linear layer's stacked modules, such as q_proj
// without k_proj, the layer's weight or bias stays frozen. Those modules' outputs get parameters of
// their own, which are copied into it before each use.
class SavedOutputs {
 public:
  SavedOutputs() = default;
  SavedOutputs(const Builder& builder, const Parameter& whole);

  explicit operator bool() const { return !runs_.empty(); }

  void copy_into(const Tensor& whole, const Weights& weights, const Rows& rows) const;
  // `grad` is that of the layer's result. The first is for a weight, and the second for a bias.
  void add_weight_gradients(const Weights& weights, const Rows& rows, const Tensor& grad,
                            const Tensor& x) const;
  void add_bias_gradients(const Weights& weights, const Rows& rows, const Tensor& grad) const;

 private:
  struct Run {
    int64_t offset;  // Among the values of the whole.
    const Parameter* own;
  };
  std::vector<Run> runs_;
};

}  // namespace weft
