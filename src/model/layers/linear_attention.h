#pragma once

#include "model/builder.h"
#include "model/tape/var.h"

namespace weft {

// The recurrence of gated DeltaNet or Mamba-2 within each sequence: see ops/linear_attention.h. In
// generation, a sequence goes on from its slot's state.
class LinearAttention {
 public:
  LinearAttention(const Builder& builder, const ops::RecurrentHeads& own_heads);

  const ops::RecurrentHeads& heads() const { return heads_; }
  // q and k: [tokens, key heads * key dim]; v and the result: [tokens, value heads * value dim];
  // log_decay and beta: fp32 [tokens, value heads].
  Var operator()(const Var& q, const Var& k, const Var& v, const Var& log_decay,
                 const Var& beta) const;

 private:
  ops::RecurrentHeads heads_;
  int64_t state_;
};

}  // namespace weft
