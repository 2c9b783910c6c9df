#pragma once

#include "model/builder.h"
#include "model/tape/var.h"

namespace weft {

// Causal softmax(q kᵀ) v within each sequence. In generation it also sees the KV cache.
class DotProductAttention {
 public:
  // `heads` are this rank's.
  DotProductAttention(const Builder& builder, const ops::Heads& heads)
      : heads_(heads), cache_(builder.add_cache(2 * heads.kv_width())) {}

  const ops::Heads& heads() const { return heads_; }
  // q: [tokens, query heads * dim]; k and v: [tokens, KV heads * dim]. The result is like q.
  Var operator()(const Var& q, const Var& k, const Var& v) const;

 private:
  ops::Heads heads_;
  int64_t cache_;
};

}  // namespace weft
