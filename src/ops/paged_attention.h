#pragma once

// Attention in generation, where the keys and values of earlier tokens are in pages of a cache.
// There is no portable kernel: every back end has its own.

#include "ops/attention.h"

namespace weft::ops {

inline constexpr int kPageTokens = 16;

// The page that holds a position of a sequence. The table begins with an offset into itself for
// each sequence. It has pages only from the first position that the sequence's new tokens see, so
// an offset may be negative.
WEFT_SCALAR int64_t page_at(const int32_t* table, int64_t sequence, int64_t position) {
  return table[table[sequence] + position / kPageTokens];
}
WEFT_SCALAR int64_t cache_row(const int32_t* table, int64_t sequence, int64_t position) {
  return page_at(table, sequence, position) * kPageTokens + position % kPageTokens;
}

// The sequence that a token belongs to, among `count`.
WEFT_SCALAR int64_t sequence_of(const int32_t* starts, int64_t count, int64_t token) {
  int64_t first = 0;
  for (int64_t end = count; end - first > 1;) {
    const int64_t middle = (first + end) / 2;
    (starts[middle] <= token ? first : end) = middle;
  }
  return first;
}

// Stores each token's k and v in the cache. Each then attends to its sequence's positions up to its
// own. A sequence's new tokens have consecutive positions. Sequences may share the pages that they
// only read, and the rest of the cache may hold anything, NaN included.
//
// A step in which every sequence has one token may be replayed with other positions and pages, so a
// kernel must read those on the device. It is fastest if the sequences of one token come first.
struct PagedAttention {
  Heads heads;
  Sequences sequences;
  Tensor q, k, v;
  Tensor positions;  // int32 [1, tokens]
  Tensor table;      // int32 [1, any]
  // [pages * kPageTokens, heads.cache_width()]. A back end lays out each page as it likes.
  Tensor cache;
  Tensor out;
  Tensor sinks;             // Optional.
  int64_t context = 0;      // No position reaches this.
  double mean_visible = 0;  // The keys that a token sees. Only profiles use it.

  Signature signature() {
    return {"paged_attention",
            {indices("starts", sequences.starts, sequences.count() + 1),
             head_rows("q", q, kRead, q, heads.query_width()),
             head_rows("k", k, kRead, q, heads.kv_width()),
             head_rows("v", v, kRead, q, heads.value_width()),
             indices("positions", positions, q.rows), indices("table", table, table.cols),
             shaped("cache", cache, kPrivate, q.dtype, cache.rows, heads.cache_width()),
             shaped("out", out, kWrite, q.dtype, q.rows, heads.out_width()),
             sink_logits(sinks, q, heads)},
            2 * (elements(q) + elements(out)) * mean_visible};
  }
};

}  // namespace weft::ops
