// Attention over the paged KV cache. In decoding, memory sets the pace, so a KV head's pages stream
// once past all the queries of its group. A chunk of a prompt has queries enough to repay a copy of
// its keys and values, and is then computed as in training.

#include <algorithm>
#include <cstring>

#include "backends/cpu/attention.h"
#include "backends/cpu/streaming.h"

namespace weft::cpu {
namespace {

using ops::kPageTokens;

constexpr int64_t kLeastChunk = 8;  // Fewer new tokens are taken one by one, as in decoding.
// A decoding token's keys are cut into spans, so that one long sequence has work for many threads.
constexpr int64_t kLeastSpan = 256, kMostSpans = 16;

// One KV head's keys, or its values, of one sequence. In a page, each KV head has its keys
// [kPageTokens, dim] and then its values, so each is read in one piece.
class Pages {
 public:
  static Pages of_keys(const ops::PagedAttention& op, int64_t sequence, int64_t kv_head) {
    return {op, sequence, kv_head * (op.heads.dim + op.heads.v_dim()), op.heads.dim};
  }
  static Pages of_values(const ops::PagedAttention& op, int64_t sequence, int64_t kv_head) {
    return {op, sequence, of_keys(op, sequence, kv_head).first_ + op.heads.dim, op.heads.v_dim()};
  }

  std::byte* at(int64_t position) const {
    const int64_t page = ops::page_at(op_.table.data<int32_t>(), sequence_, position);
    const int64_t offset =
        (page * op_.cache.cols + first_) * kPageTokens + position % kPageTokens * width_;
    return op_.cache.data<std::byte>() + offset * value_bytes_;
  }

  // Calls visit(rows, done, next) for each page's part of the positions [begin, end), of which
  // `done` came before it. `next` is where the next part starts, or for the last one `afterwards`.
  template <class Visitor>
  void for_each(int64_t begin, int64_t end, const void* afterwards, const Visitor& visit) const {
    for (int64_t position = begin; position < end;) {
      const int64_t stop = std::min(end, round_up(position + 1, kPageTokens));
      visit(Tensor::borrow(at(position), op_.cache.dtype, stop - position, width_),
            position - begin, stop < end ? at(stop) : afterwards);
      position = stop;
    }
  }

  Floats gather(int64_t begin, int64_t end) const {
    Floats all((end - begin) * width_);
    for_each(begin, end, nullptr, [&](const Tensor& rows, int64_t done, const void* /*next*/) {
      const Tensor flat = rows.flat();
      std::copy_n(RowBuffer(flat).load(0), flat.cols, &all[done * width_]);
    });
    return all;
  }

  // Takes this head's part of a row that has all KV heads.
  void store(int64_t position, const Tensor& heads, int64_t row, int64_t kv_head) const {
    const int64_t offset = row * heads.stride + kv_head * width_;
    std::memcpy(at(position), heads.data<std::byte>() + offset * value_bytes_,
                width_ * value_bytes_);
  }

 private:
  Pages(const ops::PagedAttention& op, int64_t sequence, int64_t first, int64_t width)
      : op_(op),
        sequence_(sequence),
        first_(first),
        width_(width),
        value_bytes_(size_of(op.cache.dtype)) {}

  const ops::PagedAttention& op_;
  int64_t sequence_, first_, width_, value_bytes_;
};

void store_new_tokens(const ops::PagedAttention& op) {
  for (int64_t s = 0; s < op.sequences.count(); ++s) {
    for (int64_t h = 0; h < op.heads.kv_heads; ++h) {
      const Pages keys = Pages::of_keys(op, s, h), values = Pages::of_values(op, s, h);
      for (int64_t t = op.sequences.host[s]; t < op.sequences.host[s + 1]; ++t) {
        keys.store(op.positions.data<int32_t>()[t], op.k, t, h);
        values.store(op.positions.data<int32_t>()[t], op.v, t, h);
      }
    }
  }
}

// Some of the keys that one token sees, and what each query head makes of them alone.
struct KeySpan {
  int64_t sequence, token, begin, end;
  Floats peaks, totals;  // Of the scores, and of exp(score - peak).
  Floats sums;           // [query_heads, v_dim]: the values, weighted by those exponentials.
};

void attend_to_span(const ops::PagedAttention& op, KeySpan& span, int64_t kv_head) {
  const Vectors& vec = vectors();
  const ops::Heads& heads = op.heads;
  const int64_t group = heads.group(), first_head = kv_head * group, count = span.end - span.begin;
  const Pages keys = Pages::of_keys(op, span.sequence, kv_head);
  const Pages values = Pages::of_values(op, span.sequence, kv_head);

  const Floats queries = floats_of(
      op.q.slice_rows(span.token, 1).slice_cols(first_head * heads.dim, group * heads.dim));
  const Tensor q = Tensor::borrow(queries).reshape(group, heads.dim);
  Floats room(group * count);
  const Tensor scores = Tensor::borrow(room).reshape(group, count);
  keys.for_each(span.begin, span.end, values.at(span.begin),
                [&](const Tensor& k, int64_t done, const void* next) {
                  const Factors term{q, k};
                  streaming().multiply_transposed({&term, 1}, scores.slice_cols(done, k.rows),
                                                  next);
                });
  if (heads.cap > 0) {
    for (float& x : room) x = heads.score(x);
  } else {
    vec.affine(room.data(), heads.scale, 0, room.data(), std::ssize(room));
  }
  for (int64_t i = 0; i < group; ++i) {
    auto* row = scores.row<float>(i);
    const float peak = span.peaks[first_head + i] = vec.largest(row, count);
    span.totals[first_head + i] = vec.exponentials(row, peak, row, count);
  }
  // Threads would share cache lines if they added to span.sums page by page.
  const Floats sums(group * heads.v_dim());
  const Tensor out = Tensor::borrow(sums).reshape(group, heads.v_dim());
  values.for_each(span.begin, span.end, sums.data(),
                  [&](const Tensor& v, int64_t done, const void* next) {
                    streaming().add_product(scores.slice_cols(done, v.rows), v, out, next);
                  });
  std::ranges::copy(sums, &span.sums[first_head * heads.v_dim()]);
}

// The softmax over all of one token's spans, and the sinks.
void join_spans(const ops::PagedAttention& op, std::span<const KeySpan> spans,
                const Floats& sinks) {
  const int64_t dim = op.heads.v_dim();
  Floats out(op.out.cols);
  for (int64_t h = 0; h < op.heads.query_heads; ++h) {
    float peak = sinks[h];
    for (const KeySpan& span : spans) peak = std::max(peak, span.peaks[h]);
    float total = std::exp(sinks[h] - peak);
    for (const KeySpan& span : spans) total += std::exp(span.peaks[h] - peak) * span.totals[h];
    for (const KeySpan& span : spans) {
      const float share = std::exp(span.peaks[h] - peak) / total;
      vectors().add_scaled(&span.sums[h * dim], share, &out[h * dim], dim);
    }
  }
  RowBuffer(op.out).store(spans[0].token, out.data());
}

void decode(const ops::PagedAttention& op, const std::vector<int64_t>& sequences,
            const Floats& sinks) {
  const ops::Heads& heads = op.heads;
  std::vector<KeySpan> spans;
  std::vector<int64_t> first_spans = {0};  // Of each token, and then the end.
  for (const int64_t s : sequences) {
    for (int64_t t = op.sequences.host[s]; t < op.sequences.host[s + 1]; ++t) {
      const int64_t end = op.positions.data<int32_t>()[t] + 1;
      const int64_t first = ops::first_visible(end - 1, heads.window);
      const int64_t length =
          std::max(kLeastSpan, round_up(ceil_div(end - first, kMostSpans), kPageTokens));
      for (int64_t begin = first; begin < end; begin += length) {
        spans.push_back({s, t, begin, std::min(end, begin + length), Floats(heads.query_heads),
                         Floats(heads.query_heads), Floats(heads.out_width())});
      }
      first_spans.push_back(std::ssize(spans));
    }
  }
  parallel_for(std::ssize(spans) * heads.kv_heads, 1, [&](int64_t i, int64_t) {
    attend_to_span(op, spans[i / heads.kv_heads], i % heads.kv_heads);
  });
  parallel_for(std::ssize(first_spans) - 1, 8, [&](int64_t begin, int64_t end) {
    for (int64_t i = begin; i < end; ++i)
      join_spans(op, {spans.data() + first_spans[i], spans.data() + first_spans[i + 1]}, sinks);
  });
}

void prefill(const ops::PagedAttention& op, const std::vector<int64_t>& sequences,
             const Floats& sinks) {
  const ops::Heads& heads = op.heads;
  parallel_for(std::ssize(sequences) * heads.query_heads, 1, [&](int64_t i, int64_t) {
    const int64_t s = sequences[i / heads.query_heads], head = i % heads.query_heads;
    const int64_t start = op.sequences.host[s], length = op.sequences.host[s + 1] - start;
    const int64_t position = op.positions.data<int32_t>()[start];
    const int64_t begin = ops::first_visible(position, heads.window), end = position + length;
    attend(heads, op.q.slice_rows(start, length).slice_cols(head * heads.dim, heads.dim),
           Pages::of_keys(op, s, head / heads.group()).gather(begin, end),
           Pages::of_values(op, s, head / heads.group()).gather(begin, end), sinks[head],
           op.out.slice_rows(start, length).slice_cols(head * heads.v_dim(), heads.v_dim()));
  });
}

}  // namespace

void execute(const ops::PagedAttention& op) {
  if (op.q.dtype != DType::kF32 && op.q.dtype != DType::kBF16) fail_unsupported(op.q.dtype);
  store_new_tokens(op);
  std::vector<int64_t> decoding, chunks;
  for (int64_t s = 0; s < op.sequences.count(); ++s)
    (op.sequences.host[s + 1] - op.sequences.host[s] < kLeastChunk ? decoding : chunks)
        .push_back(s);
  const Floats sinks = sinks_of(op.sinks, op.heads);
  decode(op, decoding, sinks);
  prefill(op, chunks, sinks);
}

}  // namespace weft::cpu
