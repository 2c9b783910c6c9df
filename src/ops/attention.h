#pragma once

// Causal attention and rotary positions. A token's heads lie side by side in its row, and q, k, v
// and their gradients may be slices of wider rows.

#include <span>

#include "ops/math.h"
#include "ops/signature.h"

namespace weft::ops {

struct Heads {
  int64_t query_heads = 0;
  int64_t kv_heads =
      0;  // Divides `query_heads`: query head h reads key and value head h / group().
  int64_t dim = 0;
  int64_t window = 0;  // A token sees this many, itself included. 0 is all before it.
  float scale = 1;     // Of the scores.

  WEFT_SCALAR int64_t group() const { return query_heads / kv_heads; }
  WEFT_SCALAR int64_t query_width() const { return query_heads * dim; }
  WEFT_SCALAR int64_t kv_width() const { return kv_heads * dim; }
};

// Sequence i is the rows [starts[i], starts[i + 1]). None is empty, and together they are all rows.
struct Sequences {
  Tensor starts;                  // int32 [1, count + 1]
  std::span<const int32_t> host;  // The same numbers, for sizing work.

  int64_t count() const { return std::ssize(host) - 1; }
  int64_t longest() const;
};

// Each head of q and k is RMS-normalized if there are weights; then elements i and i + dim / 2 are
// turned by their position's angle i.
struct Rope {
  Heads heads;
  float eps = 0;
  Tensor in, out;             // [tokens, (query_heads + kv_heads) * dim]. They may be the same.
  Tensor positions;           // int32 [1, tokens]
  Tensor angles;              // fp32 [any, dim]: dim / 2 cosines, then the sines.
  Tensor q_weight, k_weight;  // Optional, together: [1, dim].
  Signature signature();
};

// Turns the gradient of Rope's `out` into that of its `in`, in place.
struct RopeBackward {
  Heads heads;
  float eps = 0;
  Tensor grad, positions, angles;
  Tensor in, q_weight, k_weight;        // Optional, together.
  Tensor grad_q_weight, grad_k_weight;  // Optional, together.
  Signature signature();
};

struct Attention {
  Heads heads;
  Sequences sequences;
  Tensor q, k, v, out;
  Tensor lse;  // fp32 [tokens, query_heads], for the backward alone. Optional.
  Signature signature();
};

struct AttentionBackward {
  Heads heads;
  Sequences sequences;
  Tensor q, k, v, out, lse, grad_out;
  Tensor grad_q, grad_k, grad_v;
  Signature signature();
};

// For generation. Stores every token's k and v at its slot and position; then each token attends
// to its slot's rows up to its own position.
struct CachedAttention {
  Heads heads;
  int64_t capacity = 0;  // Positions in a slot.
  Tensor q, k, v;
  Tensor slots, positions;  // int32 [1, tokens]
  Tensor cache;             // [slots * capacity, 2 * kv_heads * dim]: a row is [k | v].
  Tensor out;
  Signature signature();
};

}  // namespace weft::ops
