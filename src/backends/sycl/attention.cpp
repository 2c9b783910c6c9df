#include "backends/sycl/attention_tile.h"

namespace weft::sycl_backend {
namespace {

// Stands for a hidden score. It is finite, so that a row with none visible yet gives no NaN.
constexpr float kHidden = -3e38F;

// What both halves of the backward pass read.
struct Backward {
  ops::Heads heads;
  View q, k, v, grad_out;
  const float* lse;
  const float* expected;  // [tokens, queries]: out · grad_out

  // A pair's probability, and the gradient of its q · k.
  WEFT_SCALAR sycl::float2 pair(int64_t query, int64_t head, float q_dot_k,
                                float grad_dot_v) const {
    const int64_t at = query * heads.query_heads + head;
    const float score = heads.score(q_dot_k), probability = sycl::exp(score - lse[at]);
    return {probability, heads.slope(score) * probability * (grad_dot_v - expected[at])};
  }
};

void find_query_gradients(Device& device, const ops::AttentionBackward& op, const Backward& in) {
  const View grad_q = op.grad_q;
  for_each_tile(device, op.heads, op.sequences, {op.heads.query_heads, 3, 2, 1},
                [=](Tile tile, TilePosition at) {
                  const int64_t dim = in.heads.dim, v_dim = in.heads.v_dim();
                  const HeadRows q = tile.take_rows(dim), k = tile.take_rows(dim),
                                 sum = tile.take_rows(dim);
                  const HeadRows v = tile.take_rows(v_dim), grad_out = tile.take_rows(v_dim);
                  float* grad_scores = tile.take_square();
                  const int64_t query = at.first + tile.lane, key_head = at.head / in.heads.group();
                  tile.load_own(q, in.q, query, at.head, query < at.end);
                  tile.load_own(grad_out, in.grad_out, query, at.head, query < at.end);
                  tile.clear(sum);
                  for (int64_t first = at.first_key(in.heads.window); first < at.first + tile.side;
                       first += tile.side) {
                    tile.load_others(k, in.k, first, at.end, key_head);
                    tile.load_others(v, in.v, first, at.end, key_head);
                    tile.barrier();
                    const Run scores = tile.dots(q, k), grads = tile.dots(grad_out, v);
#pragma unroll
                    for (int j = 0; j < kRun; ++j) {
                      const float grad =
                          in.pair(sycl::min(query, at.end - 1), at.head, scores[j], grads[j])[1];
                      tile.entry(grad_scores, j) =
                          at.sees(query, first + tile.part * kRun + j, in.heads.window) ? grad : 0;
                    }
                    tile.barrier();
                    tile.add_weighted(sum, 1, grad_scores, k);
                    tile.barrier();
                  }
                  if (query < at.end) tile.store_own(sum, 1, grad_q, query, at.head);
                });
}

// Here a work-group owns keys, and meets the queries of every head that shares them.
void find_key_gradients(Device& device, const ops::AttentionBackward& op, const Backward& in) {
  const View grad_k = op.grad_k, grad_v = op.grad_v;
  for_each_tile(device, op.heads, op.sequences, {op.heads.kv_heads, 3, 3, 2},
                [=](Tile tile, TilePosition at) {
                  const int64_t dim = in.heads.dim, v_dim = in.heads.v_dim();
                  const HeadRows q = tile.take_rows(dim), k = tile.take_rows(dim),
                                 k_sum = tile.take_rows(dim);
                  const HeadRows v = tile.take_rows(v_dim), grad_out = tile.take_rows(v_dim),
                                 v_sum = tile.take_rows(v_dim);
                  float *probabilities = tile.take_square(), *grad_scores = tile.take_square();
                  const int64_t key = at.first + tile.lane, window = in.heads.window,
                                group = in.heads.group();
                  const int64_t end =
                      window > 0 ? sycl::min(at.end, at.first + tile.side + window - 1) : at.end;
                  tile.load_own(k, in.k, key, at.head, key < at.end);
                  tile.load_own(v, in.v, key, at.head, key < at.end);
                  tile.clear(k_sum);
                  tile.clear(v_sum);
                  for (int64_t head = at.head * group; head < (at.head + 1) * group; ++head) {
                    for (int64_t first = at.first; first < end; first += tile.side) {
                      tile.load_others(q, in.q, first, at.end, head);
                      tile.load_others(grad_out, in.grad_out, first, at.end, head);
                      tile.barrier();
                      const Run scores = tile.dots(k, q), grads = tile.dots(v, grad_out);
#pragma unroll
                      for (int j = 0; j < kRun; ++j) {
                        const int64_t query = first + tile.part * kRun + j;
                        const sycl::float2 pair =
                            in.pair(sycl::min(query, at.end - 1), head, scores[j], grads[j]);
                        tile.entry(probabilities, j) = at.sees(query, key, window) ? pair[0] : 0;
                        tile.entry(grad_scores, j) = at.sees(query, key, window) ? pair[1] : 0;
                      }
                      tile.barrier();
                      tile.add_weighted(v_sum, 1, probabilities, grad_out);
                      tile.add_weighted(k_sum, 1, grad_scores, q);
                      tile.barrier();
                    }
                  }
                  if (key >= at.end) return;
                  tile.store_own(k_sum, 1, grad_k, key, at.head);
                  tile.store_own(v_sum, 1, grad_v, key, at.head);
                });
}

}  // namespace

// The softmax is formed as the keys go by: when the largest score rises, the sums so far shrink.
void execute(Device& device, const ops::Attention& op) {
  const View all_q = op.q, all_k = op.k, all_v = op.v, out = op.out, sinks = op.sinks;
  float* lse = op.lse.data<float>();
  const ops::Heads heads = op.heads;
  for_each_tile(
      device, heads, op.sequences, {heads.query_heads, 2, 2, 2}, [=](Tile tile, TilePosition at) {
        const HeadRows q = tile.take_rows(heads.dim), k = tile.take_rows(heads.dim);
        const HeadRows v = tile.take_rows(heads.v_dim()), sum = tile.take_rows(heads.v_dim());
        float *scores = tile.take_square(), *weights = tile.take_square();
        const int64_t query = at.first + tile.lane, key_head = at.head / heads.group();
        tile.load_own(q, all_q, query, at.head, query < at.end);
        tile.clear(sum);
        float peak = sinks ? sinks(0, at.head) : kHidden;
        float total = sinks ? 1 : 0;
        for (int64_t first = at.first_key(heads.window); first < at.first + tile.side;
             first += tile.side) {
          tile.load_others(k, all_k, first, at.end, key_head);
          tile.load_others(v, all_v, first, at.end, key_head);
          tile.barrier();
          const Run dots = tile.dots(q, k);
#pragma unroll
          for (int j = 0; j < kRun; ++j) {
            const bool seen = at.sees(query, first + tile.part * kRun + j, heads.window);
            tile.entry(scores, j) = seen ? heads.score(dots[j]) : kHidden;
          }
          tile.barrier();
          const float old_peak = peak;
          for (int64_t j = 0; j < tile.side; ++j)
            peak = sycl::max(peak, scores[j * tile.side + tile.lane]);
          for (int j = 0; j < kRun; ++j) {
            const float score = tile.entry(scores, j);
            tile.entry(weights, j) = score == kHidden ? 0 : sycl::exp(score - peak);
          }
          tile.barrier();
          const float keep = sycl::exp(old_peak - peak);
          total *= keep;
          for (int64_t j = 0; j < tile.side; ++j) total += weights[j * tile.side + tile.lane];
          tile.add_weighted(sum, keep, weights, v);
          tile.barrier();
        }
        if (query >= at.end) return;
        tile.store_own(sum, 1 / total, out, query, at.head);
        if (lse != nullptr && tile.part == 0)
          lse[query * heads.query_heads + at.head] = peak + sycl::log(total);
      });
}

void execute(Device& device, const ops::AttentionBackward& op) {
  const View out = op.out, grad_out = op.grad_out;
  const int64_t queries = op.heads.query_heads, dim = op.heads.v_dim();
  float* expected = device.workspace(op.q.rows * queries);
  Launcher{device}.for_each_row(op.q.rows * queries, dim, [=](auto team, int64_t row) {
    const int64_t t = row / queries, first = row % queries * dim;
    const float sum =
        team.sum(dim, [&](int64_t d) { return out(t, first + d) * grad_out(t, first + d); });
    if (team.leads()) expected[row] = sum;
  });
  const Backward in{op.heads, op.q, op.k, op.v, op.grad_out, op.lse.data<float>(), expected};
  find_query_gradients(device, op, in);
  find_key_gradients(device, op, in);
  if (!op.grad_sinks) return;
  const View sinks = op.sinks;
  float* grad_sinks = op.grad_sinks.data<float>();
  const int64_t tokens = op.q.rows;
  Launcher{device}.for_each_row(queries, tokens, [=](auto team, int64_t head) {
    const float sum = team.sum(tokens, [&](int64_t t) {
      return sycl::exp(sinks(0, head) - in.lse[t * queries + head]) * expected[t * queries + head];
    });
    if (team.leads()) grad_sinks[head] -= sum;
  });
}

// A work-group for each token and head. Its work-items take a key each to score, and then an
// element each of the result.
void execute(Device& device, const ops::PagedAttention& op) {
  const View q = op.q, k = op.k, v = op.v, cache = op.cache, out = op.out, sinks = op.sinks;
  const TypedView<int32_t> positions = op.positions;
  const int32_t *starts = op.sequences.starts.data<int32_t>(), *table = op.table.data<int32_t>();
  const ops::Heads heads = op.heads;
  const int64_t sequences = op.sequences.count(), width = heads.kv_width(), dim = heads.dim,
                v_dim = heads.v_dim();
  Launcher{device}.for_each_pack<1>(op.q.rows, heads.cache_width(), [=](int64_t t, int64_t c) {
    cache.put(ops::cache_row(table, ops::sequence_of(starts, sequences, t), positions[t]), c,
              c < width ? k(t, c) : v(t, c - width));
  });
  const int64_t size = device.limits.team_size;
  device.queue.submit([&](sycl::handler& handler) {
    const sycl::local_accessor<float> weights(size, handler), sum(v_dim, handler);
    handler.parallel_for(
        sycl::nd_range<1>(op.q.rows * heads.query_heads * size, size), [=](sycl::nd_item<1> item) {
          const WorkGroup team{{item.get_group()}};
          const int64_t t = item.get_group(0) / heads.query_heads,
                        head = item.get_group(0) % heads.query_heads;
          const int64_t lane = item.get_local_id(0), key_head = head / heads.group();
          const int64_t sequence = ops::sequence_of(starts, sequences, t), end = positions[t] + 1;
          const auto row = [&](int64_t position) {
            return ops::cache_row(table, sequence, position);
          };
          team.each(v_dim, [&](int64_t d) { sum[d] = 0; });
          float peak = sinks ? sinks(0, head) : kHidden;
          float total = sinks ? 1 : 0;
          for (int64_t first = ops::first_visible(positions[t], heads.window); first < end;
               first += size) {
            const int64_t count = sycl::min(size, end - first),
                          key = row(sycl::min(first + lane, end - 1));
            float score = 0;
            for (int64_t d = 0; d < dim; ++d)
              score += q(t, head * dim + d) * cache(key, key_head * dim + d);
            score = heads.score(score);
            const float old_peak = peak;
            peak = sycl::max(peak, team.maximum(score));
            const float keep = sycl::exp(old_peak - peak);
            weights[lane] = lane < count ? sycl::exp(score - peak) : 0;
            total = total * keep + team.total(weights[lane]);
            team.barrier();
            team.each(v_dim, [&](int64_t d) {
              float value = keep * sum[d];
              for (int64_t j = 0; j < count; ++j)
                value += weights[j] * cache(row(first + j), width + key_head * v_dim + d);
              sum[d] = value;
            });
            team.barrier();
          }
          team.each(v_dim, [&](int64_t d) { out.put(t, head * v_dim + d, sum[d] / total); });
        });
  });
}

}  // namespace weft::sycl_backend
