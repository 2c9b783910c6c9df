// Attention in tiles of queries by keys, with a running softmax, so the T × T scores never exist.

#include <algorithm>
#include <utility>

#include "backends/cpu/overrides.h"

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
  Tensor view(const Tensor& rows, int64_t head) const {
    return rows.slice_rows(start, length).slice_cols(head * heads.dim, heads.dim);
  }
  // Copies are contiguous fp32, [length, dim].
  Floats load(const Tensor& rows, int64_t head) const { return floats_of(view(rows, head)); }
  void store(const Floats& values, const Tensor& rows, int64_t head) const {
    const Tensor to = view(rows, head);
    RowBuffer out(to);
    for (int64_t t = 0; t < length; ++t) out.store(t, &values[t * heads.dim]);
  }
};

void for_each_slab(const ops::Heads& heads, const ops::Sequences& sequences,
                   const std::function<void(const Slab&)>& work) {
  parallel_for(sequences.count() * heads.kv_heads, 1, [&](int64_t i, int64_t) {
    const int32_t* bounds = &sequences.host[i / heads.kv_heads];
    work({heads, bounds[0], bounds[1] - bounds[0], i % heads.kv_heads});
  });
}

struct Tile {
  const Slab& slab;
  int64_t first_query, queries, first_key, keys;

  Tensor of_queries(const Floats& all) const {
    return matrix(all, slab.length, slab.heads.dim).slice_rows(first_query, queries);
  }
  Tensor of_keys(const Floats& all) const {
    return matrix(all, slab.length, slab.heads.dim).slice_rows(first_key, keys);
  }
  // Query `t`'s scores, with -inf for the keys that it may not see. Going over those too is faster
  // than the single values that would end a shorter row.
  float* masked_row(const Tensor& scores, int64_t t) const {
    float* row = scores.row<float>(t - first_query);
    const int64_t end = std::clamp<int64_t>(t + 1 - first_key, 0, keys);
    const int64_t begin =
        std::clamp<int64_t>(ops::first_visible(t, slab.heads.window) - first_key, 0, end);
    std::fill(row, row + begin, -HUGE_VALF);
    std::fill(row + end, row + keys, -HUGE_VALF);
    return row;
  }
};

// Only the tiles that the mask leaves something of.
void for_each_tile(const Slab& slab, const std::function<void(const Tile&)>& work) {
  for (int64_t query = 0; query < slab.length; query += kQueryTile) {
    const int64_t end = std::min(slab.length, query + kQueryTile);
    for (int64_t key = ops::first_visible(query, slab.heads.window); key < end; key += kKeyTile) {
      work({slab, query, end - query, key, std::min(kKeyTile, end - key)});
    }
  }
}

}  // namespace

void execute(const ops::Attention& op) {
  const Vectors& vec = vectors();
  const int64_t dim = op.heads.dim;
  for_each_slab(op.heads, op.sequences, [&](const Slab& slab) {
    const Floats k = slab.load(op.k, slab.key_head);
    const Floats v = slab.load(op.v, slab.key_head);
    const Floats room(kQueryTile * std::min(kKeyTile, slab.length));
    for (int64_t i = 0; i < op.heads.group(); ++i) {
      const int64_t head = slab.query_head(i);
      const Floats q = slab.load(op.q, head);
      Floats out(q.size());
      Floats peaks(slab.length, -HUGE_VALF);
      Floats totals(slab.length);
      for_each_tile(slab, [&](const Tile& tile) {
        const Tensor scores = matrix(room, tile.queries, tile.keys);
        multiply(kABt, op.heads.scale, tile.of_queries(q), tile.of_keys(k), 0, scores);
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
      for (int64_t t = 0; t < slab.length; ++t) {
        vec.affine(&out[t * dim], 1 / totals[t], 0, &out[t * dim], dim);
        if (op.lse) op.lse.row<float>(slab.start + t)[head] = peaks[t] + std::log(totals[t]);
      }
      slab.store(out, op.out, head);
    }
  });
}

void execute(const ops::AttentionBackward& op) {
  const Vectors& vec = vectors();
  const int64_t dim = op.heads.dim;
  for_each_slab(op.heads, op.sequences, [&](const Slab& slab) {
    const Floats k = slab.load(op.k, slab.key_head);
    const Floats v = slab.load(op.v, slab.key_head);
    const Floats grad_k(k.size());
    const Floats grad_v(v.size());
    const Floats room(kQueryTile * std::min(kKeyTile, slab.length));
    const Floats grad_room(room.size());
    for (int64_t i = 0; i < op.heads.group(); ++i) {
      const int64_t head = slab.query_head(i);
      const Floats q = slab.load(op.q, head);
      const Floats out = slab.load(op.out, head);
      const Floats grad_out = slab.load(op.grad_out, head);
      const Floats grad_q(q.size());
      for_each_tile(slab, [&](const Tile& tile) {
        const Tensor weights = matrix(room, tile.queries, tile.keys);
        const Tensor grad_scores = matrix(grad_room, tile.queries, tile.keys);
        multiply(kABt, op.heads.scale, tile.of_queries(q), tile.of_keys(k), 0, weights);
        multiply(kABt, 1, tile.of_queries(grad_out), tile.of_keys(v), 0, grad_scores);
        for (int64_t t = tile.first_query; t < tile.first_query + tile.queries; ++t) {
          float* row = tile.masked_row(weights, t);
          const float logsumexp = op.lse.row<float>(slab.start + t)[head];
          vec.exponentials(row, logsumexp, row, tile.keys);
          float* grad = grad_scores.row<float>(t - tile.first_query);
          vec.affine(grad, 1, -vec.dot(&out[t * dim], &grad_out[t * dim], dim), grad, tile.keys);
          vec.multiply(grad, row, grad, tile.keys);
        }
        multiply(kAtB, 1, weights, tile.of_queries(grad_out), 1, tile.of_keys(grad_v));
        multiply(kAtB, op.heads.scale, grad_scores, tile.of_queries(q), 1, tile.of_keys(grad_k));
        multiply(kAB, op.heads.scale, grad_scores, tile.of_keys(k), 1, tile.of_queries(grad_q));
      });
      slab.store(grad_q, op.grad_q, head);
    }
    slab.store(grad_k, op.grad_k, slab.key_head);
    slab.store(grad_v, op.grad_v, slab.key_head);
  });
}

void execute(const ops::CachedAttention& op) {
  const Vectors& vec = vectors();
  const ops::Heads& heads = op.heads;
  const int32_t* positions = op.positions.data<int32_t>();
  const auto slot_start = [&](int64_t t) { return op.slots.data<int32_t>()[t] * op.capacity; };
  for (int64_t t = 0; t < op.q.rows; ++t) {
    const Tensor row = op.cache.slice_rows(slot_start(t) + positions[t], 1);
    convert_on_host(op.k.slice_rows(t, 1), row.slice_cols(0, op.k.cols));
    convert_on_host(op.v.slice_rows(t, 1), row.slice_cols(op.k.cols, op.k.cols));
  }
  parallel_for(op.q.rows * heads.query_heads, 1, [&](int64_t i, int64_t) {
    const int64_t t = i / heads.query_heads;
    const int64_t head = i % heads.query_heads;
    const int64_t first = ops::first_visible(positions[t], heads.window);
    const int64_t count = positions[t] + 1 - first;
    const Slab query{heads, t, 1, head / heads.group()};
    const Slab seen{heads, slot_start(t) + first, count, query.key_head};
    const Tensor key_rows = seen.view(op.cache, seen.key_head);
    const Tensor value_rows = seen.view(op.cache, heads.kv_heads + seen.key_head);
    RowBuffer keys(key_rows);
    RowBuffer values(value_rows);
    const Floats q = query.load(op.q, head);
    Floats scores(count);
    for (int64_t j = 0; j < count; ++j) {
      scores[j] = heads.scale * vec.dot(q.data(), keys.load(j), heads.dim);
    }
    const float peak = vec.largest(scores.data(), count);
    const float total = vec.exponentials(scores.data(), peak, scores.data(), count);
    Floats out(heads.dim);
    for (int64_t j = 0; j < count; ++j) {
      vec.add_scaled(values.load(j), scores[j] / total, out.data(), heads.dim);
    }
    query.store(out, op.out, head);
  });
}

}  // namespace weft::cpu
