#pragma once

#include "model/builder.h"
#include "model/tape/context_parallel.h"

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
  // On all the tokens, and the heads of this context-parallel rank.
  Var recur(const Var& q, const Var& k, const Var& v, const Var& log_decay, const Var& beta) const;

  ops::RecurrentHeads heads_;
  HeadShare share_;
  int64_t state_;
};

}  // namespace weft
