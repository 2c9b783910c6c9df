#pragma once

// Context parallelism in its all-to-all form (Ulysses). Each rank has some of a micro-batch's
// tokens. A layer that mixes tokens trades them for all the tokens of some of its heads, runs the
// usual kernel, and trades back. With cp = 1 nothing moves.

#include "model/tape/var.h"

namespace weft {

// How the context-parallel ranks divide a layer's heads, as evenly as they can. Each `group` heads
// read one head of keys, of which a rank gets a copy if it has any of them.
class HeadShare {
 public:
  HeadShare(const MeshCoordinate& place, int64_t heads, int64_t group = 1);

  // This rank's.
  int64_t heads() const { return first_of(rank_ + 1) - first_of(rank_); }
  int64_t key_heads() const { return heads() / own_group_; }
  // Its part of a tensor, which may be absent, whose columns or rows go by head.
  Tensor columns_of(const Tensor& all) const;
  Tensor rows_of(const Tensor& all) const;

  // [own tokens, all heads] -> [all tokens, own heads]
  Var to_heads(const Var& x) const { return trade(x, 1, 1); }
  // The same for heads of keys. The gradients of a head's copies are summed.
  Var to_key_heads(const Var& x) const { return trade(x, group_, own_group_); }
  // [all tokens, own heads] -> [own tokens, all heads]
  Var to_tokens(const Var& y) const;

 private:
  struct Columns;

  // Rank 0, which the simulator traces, has the most.
  int64_t first_of(int rank) const { return ceil_div(all_ * rank, ranks_); }
  Var trade(const Var& x, int64_t group, int64_t own_group) const;

  int rank_, ranks_;
  int64_t all_, group_;
  int64_t own_group_;  // Of the heads that read one copy. No rank's share cuts through them.
};

// From a list with a value for each of this rank's supervised tokens to one for all the ranks'.
Tensor all_gather_supervised(const Pass& pass, const Tensor& own);
// The other way, as a view. `all` may be absent.
Tensor own_supervised(const Pass& pass, const Tensor& all);

}  // namespace weft
