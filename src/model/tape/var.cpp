#include "model/tape/var.h"

namespace weft {

Var::Var(Pass& pass, const Rows& rows, Tensor value, Slot gradient)
    : node_(std::make_shared<Node>(Node{&pass, rows, std::move(value), {}, std::move(gradient)})) {}

Var::Var(Pass& pass, const Rows& rows, Tensor value) : Var(pass, rows, std::move(value), nullptr) {
  node_->gradient = std::make_shared<GradientSlot>(rows, cols(), node_->value.dtype);
}

Var Var::pending_sum(const Var& base, const Var& update) {
  Var sum = base.with(base.value());
  sum.node_->update = update.value();
  return sum;
}

Var::Terms Var::take_terms() const {
  if (!node_->update) return {node_->value};
  Tensor update = std::exchange(node_->update, {});
  Tensor sum = is_only_reference(update) && update.stride == update.cols
                   ? update
                   : rows().matrix(cols(), update.dtype);
  Tensor base = std::exchange(node_->value, sum);
  return {std::move(base), std::move(update), std::move(sum)};
}

const Tensor& Var::value() const {
  if (node_->update) {
    const auto [base, update, sum] = take_terms();
    if (sum.memory != update.memory) rows().run(ops::Copy{update, sum});
    rows().run(ops::Copy{base, sum, true});
  }
  return node_->value;
}

SavedValue Var::saved() const {
  return [tensor = value()] { return tensor; };
}

}  // namespace weft
