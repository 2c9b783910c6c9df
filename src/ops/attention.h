#pragma once

// Causal attention. A token's heads lie side by side in its row, and q, k, v and their gradients
// may be slices of wider rows. There is no portable kernel: every back end has its own.
//
// `sinks` has a logit for each query head, which joins the denominator of every softmax of that
// head and carries no value. The scale and the cap don't apply to it.

#include <algorithm>
#include <cmath>
#include <span>

#include "ops/signature.h"

namespace weft::ops {

struct Heads {
  int64_t query_heads = 0;
  int64_t kv_heads = 0;   // Divides `query_heads`. Query head h reads KV head h / group().
  int64_t dim = 0;        // Of q and k.
  int64_t window = 0;     // A token sees this many, itself included. 0 is all before it.
  float scale = 1;        // Of the scores.
  float cap = 0;          // Scores become cap * tanh(scale * q · k / cap). 0 is none.
  int64_t value_dim = 0;  // Of v and the result. 0 is `dim`.

  WEFT_SCALAR int64_t group() const { return query_heads / kv_heads; }
  WEFT_SCALAR int64_t query_width() const { return query_heads * dim; }
  WEFT_SCALAR int64_t kv_width() const { return kv_heads * dim; }
  WEFT_SCALAR int64_t v_dim() const { return value_dim > 0 ? value_dim : dim; }
  WEFT_SCALAR int64_t value_width() const { return kv_heads * v_dim(); }
  WEFT_SCALAR int64_t out_width() const { return query_heads * v_dim(); }
  WEFT_SCALAR int64_t cache_width() const { return kv_width() + value_width(); }

  // A pair's score from its q · k, and from the score its derivative by q · k.
  template <class T>
  WEFT_SCALAR T score(T dot) const {
    return cap > 0 ? cap * std::tanh(scale * dot / cap) : scale * dot;
  }
  template <class T>
  WEFT_SCALAR T slope(T of_score) const {
    return cap > 0 ? scale * (1 - (of_score / cap) * (of_score / cap)) : scale;
  }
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
  // How many sequences of one token come first. In generation, those are the ones that decode.
  int64_t leading_singles() const {
    int64_t singles = 0;
    while (singles < count() && host[singles + 1] == singles + 1) ++singles;
    return singles;
  }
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

inline Argument sink_logits(Tensor& sinks, const Tensor& q, const Heads& heads) {
  return optional(shaped("sinks", sinks, kRead, q.dtype, 1, heads.query_heads));
}

// Of matmuls over all the (query, key) pairs that the mask leaves, whose widths add up to
// `features`.
inline double attention_flops(const Heads& heads, const Sequences& sequences, int64_t features) {
  double pairs = 0;
  for (int64_t i = 0; i < sequences.count(); ++i) {
    const int64_t length = sequences.host[i + 1] - sequences.host[i];
    const int64_t hidden = first_visible(length - 1, heads.window);
    pairs += static_cast<double>(length * (length + 1) - hidden * (hidden + 1)) / 2;
  }
  return 2 * pairs * static_cast<double>(heads.query_heads * features);
}

struct Attention {
  Heads heads;
  Sequences sequences;
  Tensor q, k, v, out;
  Tensor lse;    // fp32 [tokens, query_heads], for the backward alone. Optional.
  Tensor sinks;  // [1, query_heads]. Optional.

  Signature signature() {
    return {"attention",
            {indices("starts", sequences.starts, sequences.count() + 1),
             head_rows("q", q, kRead, q, heads.query_width()),
             head_rows("k", k, kRead, q, heads.kv_width()),
             head_rows("v", v, kRead, q, heads.value_width()),
             shaped("out", out, kWrite, q.dtype, q.rows, heads.out_width()),
             optional(shaped("lse", lse, kPrivate, kF32, q.rows, heads.query_heads)),
             sink_logits(sinks, q, heads)},
            attention_flops(heads, sequences, heads.dim + heads.v_dim())};
  }
};

struct AttentionBackward {
  Heads heads;
  Sequences sequences;
  Tensor q, k, v, out, lse, grad_out;
  Tensor grad_q, grad_k, grad_v;
  Tensor sinks, grad_sinks;  // Both optional.

  Signature signature() {
    return {"attention_backward",
            {indices("starts", sequences.starts, sequences.count() + 1),
             head_rows("q", q, kRead, q, heads.query_width()),
             head_rows("k", k, kRead, q, heads.kv_width()),
             head_rows("v", v, kRead, q, heads.value_width()),
             shaped("out", out, kRead, q.dtype, q.rows, heads.out_width()),
             shaped("lse", lse, kPrivate, kF32, q.rows, heads.query_heads),
             like("grad_out", grad_out, kRead, out), strided(like("grad_q", grad_q, kWrite, q)),
             strided(like("grad_k", grad_k, kWrite, k)), strided(like("grad_v", grad_v, kWrite, v)),
             sink_logits(sinks, q, heads),
             parameter_gradient("grad_sinks", grad_sinks, heads.query_heads)},
            // The scores are computed again.
            attention_flops(heads, sequences, 3 * heads.dim + 2 * heads.v_dim())};
  }
};

}  // namespace weft::ops
