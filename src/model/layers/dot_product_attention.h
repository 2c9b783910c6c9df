#pragma once

#include "model/builder.h"
#include "model/tape/context_parallel.h"

namespace weft {

struct DotProductOptions {
  // The name, after the builder's prefix, of a learned logit for each query head of the whole
  // model. It joins the softmax's denominator and carries no value. Empty if there is none.
  std::string sinks;
  // Layers that give the same name here have one KV cache. They must pass the same k and v.
  std::string shared_cache;
};

// Causal softmax(q kᵀ) v within each sequence. In generation it also sees the KV cache.
class DotProductAttention {
 public:
  using Options = DotProductOptions;

  // `heads` are this tensor-parallel rank's.
  DotProductAttention(const Builder& builder, const ops::Heads& heads, const Options& options = {});

  const ops::Heads& heads() const { return heads_; }
  // q: [tokens, query heads * dim]; k: [tokens, KV heads * dim]; v: [tokens, KV heads * value dim].
  // Returns [tokens, query heads * value dim].
  Var operator()(const Var& q, const Var& k, const Var& v) const;

 private:
  // On all the tokens, and the heads of this context-parallel rank.
  Var attend(const Var& q, const Var& k, const Var& v) const;

  ops::Heads heads_;
  HeadShare share_;
  int64_t cache_;
  const Parameter* sinks_ = nullptr;
};

}  // namespace weft
