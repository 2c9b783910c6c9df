// Attention in tiles of queries by keys, with a running softmax, so the T × T scores never exist.

#include "backends/cpu/attention.h"

#include <algorithm>
#include <utility>

namespace weft::cpu {
namespace {

using enum ops::MatmulForm;

constexpr int64_t kQueryTile = 64;
constexpr int64_t kKeyTile = 512;
static_assert(kKeyTile >= kQueryTile, "each query must see a key of its first tile, for its peak");

Tensor matrix(const Floats& values, int64_t rows, int64_t cols) {
  return Tensor::borrow(values.data(), DType::kF32, rows, cols);
}

// One key head of one sequence: the work that a thread takes.
struct Slab {
  const ops::Heads& heads;
  int64_t start, length, key_head;

  int64_t query_head(int64_t i) const { return key_head * heads.group() + i; }
  // This sequence's part of a tensor that has query heads, or one that has KV heads.
  Tensor of_head(const Tensor& rows, int64_t head) const {
    return view(rows, head, heads.query_heads);
  }
  Tensor of_key_head(const Tensor& rows) const { return view(rows, key_head, heads.kv_heads); }
  Tensor view(const Tensor& rows, int64_t head, int64_t count) const {
    const int64_t dim = rows.cols / count;
    return rows.slice_rows(start, length).slice_cols(head * dim, dim);
  }
};

// The reverse of floats_of.
void store_floats(const Floats& values, const Tensor& to) {
  RowBuffer out(to);
  for (int64_t t = 0; t < to.rows; ++t) out.store(t, &values[t * to.cols]);
}

void for_each_slab(const ops::Heads& heads, const ops::Sequences& sequences,
                   const std::function<void(const Slab&)>& work) {
  parallel_for(sequences.count() * heads.kv_heads, 1, [&](int64_t i, int64_t) {
    const int32_t* bounds = &sequences.host[i / heads.kv_heads];
    work({heads, bounds[0], bounds[1] - bounds[0], i % heads.kv_heads});
  });
}

// `length` queries, which also see up to `earlier` keys before their own.
struct Band {
  const ops::Heads& heads;
  int64_t length, earlier = 0;

  int64_t first_key(int64_t query) const {
    return ops::first_visible(earlier + query, heads.window);
  }
};

struct Tile {
  const Band& band;
  int64_t first_query, queries, first_key, keys;

  Tensor of_queries(const Floats& all) const {
    return matrix(all, band.length, std::ssize(all) / band.length).slice_rows(first_query, queries);
  }
  Tensor of_keys(const Floats& all) const {
    const int64_t count = band.earlier + band.length;
    return matrix(all, count, std::ssize(all) / count).slice_rows(first_key, keys);
  }
  // Writes the scores of all its pairs.
  void score(const Floats& q, const Floats& k, const Tensor& scores) const {
    const ops::Heads& heads = band.heads;
    multiply(kABt, heads.cap > 0 ? 1 : heads.scale, of_queries(q), of_keys(k), 0, scores);
    if (heads.cap == 0) return;
    for (float& x : std::span(scores.data<float>(), scores.size())) x = heads.score(x);
  }
  // Query `t`'s scores, with -inf for the keys that it may not see. Going over those too is faster
  // than the single values that would end a shorter row.
  float* masked_row(const Tensor& scores, int64_t t) const {
    float* row = scores.row<float>(t - first_query);
    const int64_t end = std::clamp<int64_t>(band.earlier + t + 1 - first_key, 0, keys);
    const int64_t begin = std::clamp<int64_t>(band.first_key(t) - first_key, 0, end);
    std::fill(row, row + begin, -HUGE_VALF);
    std::fill(row + end, row + keys, -HUGE_VALF);
    return row;
  }
};

// Only the tiles that the mask leaves something of.
void for_each_tile(const Band& band, const std::function<void(const Tile&)>& work) {
  for (int64_t query = 0; query < band.length; query += kQueryTile) {
    const int64_t queries = std::min(kQueryTile, band.length - query);
    const int64_t end = band.earlier + query + queries;
    for (int64_t key = band.first_key(query); key < end; key += kKeyTile) {
      work({band, query, queries, key, std::min(kKeyTile, end - key)});
    }
  }
}

}  // namespace

Floats sinks_of(const Tensor& sinks, const ops::Heads& heads) {
  return sinks ? floats_of(sinks) : Floats(heads.query_heads, -HUGE_VALF);
}

void attend(const ops::Heads& heads, const Tensor& queries, const Floats& k, const Floats& v,
            float sink, const Tensor& result, const Tensor& lse) {
  const Vectors& vec = vectors();
  const int64_t dim = heads.v_dim(), length = queries.rows, keys = std::ssize(k) / heads.dim;
  const Floats q = floats_of(queries);
  const Floats room(std::min(kQueryTile, length) * std::min(kKeyTile, keys));
  Floats out(length * dim);
  Floats peaks(length, sink);
  Floats totals(length, 1);
  for_each_tile({heads, length, keys - length}, [&](const Tile& tile) {
    const Tensor scores = matrix(room, tile.queries, tile.keys);
    tile.score(q, k, scores);
    for (int64_t t = tile.first_query; t < tile.first_query + tile.queries; ++t) {
      float* row = tile.masked_row(scores, t);
      const float peak = std::max(peaks[t], vec.largest(row, tile.keys));
      const float fade = std::exp(std::exchange(peaks[t], peak) - peak);
      totals[t] *= fade;
      totals[t] += vec.exponentials(row, peak, row, tile.keys);
      vec.affine(&out[t * dim], fade, 0, &out[t * dim], dim);
    }
    multiply(kAB, 1, scores, tile.of_keys(v), 1, tile.of_queries(out));
  });
  for (int64_t t = 0; t < length; ++t) {
    vec.affine(&out[t * dim], 1 / totals[t], 0, &out[t * dim], dim);
    if (lse) *lse.row<float>(t) = peaks[t] + std::log(totals[t]);
  }
  store_floats(out, result);
}

void execute(const ops::Attention& op) {
  const Floats sinks = sinks_of(op.sinks, op.heads);
  for_each_slab(op.heads, op.sequences, [&](const Slab& slab) {
    const Floats k = floats_of(slab.of_key_head(op.k));
    const Floats v = floats_of(slab.of_key_head(op.v));
    for (int64_t i = 0; i < op.heads.group(); ++i) {
      const int64_t head = slab.query_head(i);
      attend(op.heads, slab.of_head(op.q, head), k, v, sinks[head], slab.of_head(op.out, head),
             op.lse ? slab.of_head(op.lse, head) : Tensor());
    }
  });
}

void execute(const ops::AttentionBackward& op) {
  const Vectors& vec = vectors();
  const int64_t dim = op.heads.v_dim();
  const Floats sinks = sinks_of(op.sinks, op.heads);
  const int64_t heads = op.heads.query_heads;
  const float scale = op.heads.cap > 0 ? 1 : op.heads.scale;  // A cap's slope has it already.
  Floats expected(op.q.rows * heads);  // out · grad_out, for each token and head.
  for_each_slab(op.heads, op.sequences, [&](const Slab& slab) {
    const Floats k = floats_of(slab.of_key_head(op.k));
    const Floats v = floats_of(slab.of_key_head(op.v));
    const Floats grad_k(k.size());
    const Floats grad_v(v.size());
    const Floats room(kQueryTile * std::min(kKeyTile, slab.length));
    const Floats grad_room(room.size());
    for (int64_t i = 0; i < op.heads.group(); ++i) {
      const int64_t head = slab.query_head(i);
      const Floats q = floats_of(slab.of_head(op.q, head));
      const Floats out = floats_of(slab.of_head(op.out, head));
      const Floats grad_out = floats_of(slab.of_head(op.grad_out, head));
      const Floats grad_q(q.size());
      for (int64_t t = 0; t < slab.length; ++t)
        expected[(slab.start + t) * heads + head] = vec.dot(&out[t * dim], &grad_out[t * dim], dim);
      for_each_tile({op.heads, slab.length}, [&](const Tile& tile) {
        const Tensor weights = matrix(room, tile.queries, tile.keys);
        const Tensor grad_dots = matrix(grad_room, tile.queries, tile.keys);
        tile.score(q, k, weights);
        multiply(kABt, 1, tile.of_queries(grad_out), tile.of_keys(v), 0, grad_dots);
        for (int64_t t = tile.first_query; t < tile.first_query + tile.queries; ++t) {
          float* grad = grad_dots.row<float>(t - tile.first_query);
          const float shift = expected[(slab.start + t) * heads + head];
          if (op.heads.cap > 0) {
            const float* scores = weights.row<float>(t - tile.first_query);
            for (int64_t j = 0; j < tile.keys; ++j)
              grad[j] = (grad[j] - shift) * op.heads.slope(scores[j]);
          } else {
            vec.affine(grad, 1, -shift, grad, tile.keys);
          }
          float* row = tile.masked_row(weights, t);
          vec.exponentials(row, op.lse.row<float>(slab.start + t)[head], row, tile.keys);
          vec.multiply(grad, row, grad, tile.keys);
        }
        multiply(kAtB, 1, weights, tile.of_queries(grad_out), 1, tile.of_keys(grad_v));
        multiply(kAtB, scale, grad_dots, tile.of_queries(q), 1, tile.of_keys(grad_k));
        multiply(kAB, scale, grad_dots, tile.of_keys(k), 1, tile.of_queries(grad_q));
      });
      store_floats(grad_q, slab.of_head(op.grad_q, head));
    }
    store_floats(grad_k, slab.of_key_head(op.grad_k));
    store_floats(grad_v, slab.of_key_head(op.grad_v));
  });
  if (!op.grad_sinks) return;
  for (int64_t head = 0; head < heads; ++head) {
    double sum = 0;
    for (int64_t t = 0; t < op.q.rows; ++t)
      sum += std::exp(sinks[head] - op.lse.row<float>(t)[head]) * expected[t * heads + head];
    op.grad_sinks.data<float>()[head] -= static_cast<float>(sum);
  }
}

}  // namespace weft::cpu
