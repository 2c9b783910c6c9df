#pragma once

#include "model/layer_spec.h"
#include "model/pass.h"

namespace weft {

// A value that the backward pass will need: the tensor itself, or a way to compute it again.
using SavedValue = std::function<Tensor()>;

// A matrix in the forward pass, with a slot for its gradient. Copies are the same value.
class Var {
 public:
  Var(Pass& pass, const Rows& rows, Tensor value);
  // Another value that adds to an existing gradient.
  Var(Pass& pass, const Rows& rows, Tensor value, Slot gradient);
  // A new value over the same rows.
  Var with(Tensor value) const { return {pass(), rows(), std::move(value)}; }

  Pass& pass() const { return *node_->pass; }
  const Rows& rows() const { return node_->rows; }
  int64_t cols() const { return node_->value.cols; }
  bool is_column_slice() const { return node_->value.stride != cols(); }
  const Tensor& value() const;
  const Slot& gradient() const { return node_->gradient; }

  // Records the backward of the function that made this value: backward(Gradient) takes this
  // value's gradient, and adds to the slots of the function's inputs.
  template <class Backward>
  void on_backward(Saves saves, Backward backward) const {
    pass().tape.record(
        saves, [slot = gradient(), run = std::move(backward)]() mutable { run(slot->take()); });
  }

  // A sum isn't computed until it is read, so that a norm can do the adding as it reads.
  struct Terms {
    Tensor base;
    Tensor update, sum;  // Absent unless a sum is pending. They may be the same.
  };
  static Var pending_sum(const Var& base, const Var& update);
  // The caller must write base + update into `sum`, which is this value from then on.
  Terms take_terms() const;
  // For a reader that adds them itself, and has no use for the sum. It stays pending.
  Terms terms() const { return {node_->value, node_->update}; }

  SavedValue saved() const;
  // The same, but by its recipe if it has one: that costs a pass over memory, and keeps nothing.
  SavedValue saved_by_recipe() const { return recipe() ? recipe() : saved(); }
  // Computes the value again from tensors that the backward pass keeps anyway.
  const SavedValue& recipe() const { return node_->recipe; }
  void set_recipe(SavedValue recipe) const { node_->recipe = std::move(recipe); }

 private:
  struct Node {
    Pass* pass;
    Rows rows;
    Tensor value;
    Tensor update;  // Still to be added to `value`.
    Slot gradient;
    SavedValue recipe;
  };
  std::shared_ptr<Node> node_;
};

}  // namespace weft
