#pragma once

#include "model/builder.h"
#include "model/inputs.h"

namespace weft {

// A table with a row for each token id, shared out among the tensor-parallel ranks: the embedding,
// the head, or both.
class Vocabulary {
 public:
  Vocabulary(const Builder& builder, const std::string& name);

  // As the embedding. -> this rank's share of [tokens, width]
  Tensor look_up(const Step& step) const;
  void look_up_backward(const Step& step, const Tensor& grad) const;

  // As the head; `step` is over the selected tokens. hidden: [tokens, width] -> fp32 [tokens, ids]
  Tensor logits(const Step& step, const Tensor& hidden) const;
  // -> fp32 [1, tokens]. With `weights`, it goes on backward from the sum of weights * losses, and
  // overwrites `hidden` with this rank's share of its gradient. Only some rows' logits exist at
  // once.
  Tensor losses(const Step& step, const Tensor& hidden, const Tensor& weights) const;

  const Unit& unit() const { return unit_; }

 private:
  const Unit& unit_;
  VocabularyShard shard_;
  const Parameter* table_;
};

}  // namespace weft
