#pragma once

// Causal attention. A token's heads lie side by side in its row, and q, k, v and their gradients
// may be slices of wider rows. There is no portable kernel: every back end has its own.

#include <algorithm>
#include <span>

#include "ops/signature.h"

namespace weft::ops {

struct Heads {
  int64_t query_heads = 0;
  int64_t kv_heads = 0;  // Divides `query_heads`. Query head h reads KV head h / group().
  int64_t dim = 0;
  int64_t window = 0;  // A token sees this many, itself included. 0 is all before it.
  float scale = 1;     // Of the scores.

  WEFT_SCALAR int64_t group() const { return query_heads / kv_heads; }
  WEFT_SCALAR int64_t query_width() const { return query_heads * dim; }
  WEFT_SCALAR int64_t kv_width() const { return kv_heads * dim; }
};

// The first key that the query at `position` sees; it sees all from there up to itself.
WEFT_SCALAR int64_t first_visible(int64_t position, int64_t window) {
  return window > 0 && position >= window ? position - window + 1 : 0;
}

// Sequence i is the rows [starts[i], starts[i + 1]). None is empty, and together they are all rows.
struct Sequences {
  Tensor starts;                  // int32 [1, count + 1]
  std::span<const int32_t> host;  // The same numbers, for sizing work.

  int64_t count() const { return std::ssize(host) - 1; }
  int64_t longest() const {
    int64_t most = 0;
    for (int64_t i = 0; i < count(); ++i) most = std::max<int64_t>(most, host[i + 1] - host[i]);
    return most;
  }
};

// An argument with the type and the rows of `q`, which may be a slice of wider rows.
inline Argument head_rows(std::string_view name, Tensor& tensor, Access access, const Tensor& q,
                          int64_t width) {
  return strided(shaped(name, tensor, access, q.dtype, q.rows, width));
}

// Of one matmul over all the (query, key) pairs that the mask leaves.
inline double attention_matmul_flops(const Heads& heads, const Sequences& sequences) {
  double pairs = 0;
  for (int64_t i = 0; i < sequences.count(); ++i) {
    const int64_t length = sequences.host[i + 1] - sequences.host[i];
    const int64_t hidden = first_visible(length - 1, heads.window);
    pairs += static_cast<double>(length * (length + 1) - hidden * (hidden + 1)) / 2;
  }
  return 2 * pairs * static_cast<double>(heads.query_width());
}

struct Attention {
  Heads heads;
  Sequences sequences;
  Tensor q, k, v, out;
  Tensor lse;  // fp32 [tokens, query_heads], for the backward alone. Optional.

  Signature signature() {
    return {"attention",
            {indices("starts", sequences.starts, sequences.count() + 1),
             head_rows("q", q, kRead, q, heads.query_width()),
             head_rows("k", k, kRead, q, heads.kv_width()),
             head_rows("v", v, kRead, q, heads.kv_width()), like("out", out, kWrite, q),
             optional(shaped("lse", lse, kPrivate, kF32, q.rows, heads.query_heads))},
            2 * attention_matmul_flops(heads, sequences)};
  }
};

struct AttentionBackward {
  Heads heads;
  Sequences sequences;
  Tensor q, k, v, out, lse, grad_out;
  Tensor grad_q, grad_k, grad_v;

  Signature signature() {
    return {
        "attention_backward",
        {indices("starts", sequences.starts, sequences.count() + 1),
         head_rows("q", q, kRead, q, heads.query_width()),
         head_rows("k", k, kRead, q, heads.kv_width()),
         head_rows("v", v, kRead, q, heads.kv_width()), like("out", out, kRead, q),
         shaped("lse", lse, kPrivate, kF32, q.rows, heads.query_heads),
         like("grad_out", grad_out, kRead, q), strided(like("grad_q", grad_q, kWrite, q)),
         strided(like("grad_k", grad_k, kWrite, k)), strided(like("grad_v", grad_v, kWrite, v))},
        5 * attention_matmul_flops(heads, sequences)};  // The scores are computed again.
  }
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

  Signature signature() {
    return {"cached_attention",
            {head_rows("q", q, kRead, q, heads.query_width()),
             head_rows("k", k, kRead, q, heads.kv_width()),
             head_rows("v", v, kRead, q, heads.kv_width()), indices("slots", slots, q.rows),
             indices("positions", positions, q.rows),
             shaped("cache", cache, kPrivate, q.dtype, cache.rows, 2 * heads.kv_width()),
             like("out", out, kWrite, q)},
            2 * elements(q) * static_cast<double>(capacity)};  // At half full.
  }
};

}  // namespace weft::ops
