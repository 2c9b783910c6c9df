#pragma once

// How this back end lays out the pages of PagedAttention's cache. A page has a run of kPageTokens
// rows for each KV head, and a row is a key and then its value. So all that a head needs of a page
// is in one piece.

#include "backends/cuda/kernel.cuh"

namespace weft::cuda {

template <class T>
struct CachePages {
  CachePages() = default;
  explicit CachePages(const ops::PagedAttention& op)
      : data(op.cache.data<T>()),
        table(op.table.data<int32_t>()),
        kv_heads(op.heads.kv_heads),
        width(op.heads.dim + op.heads.v_dim()) {}

  // To be indexed by position / kPageTokens, as in ops::page_at().
  __device__ const int32_t* pages_of(int sequence) const { return table + table[sequence]; }
  __device__ T* row(int page, int kv_head, unsigned position) const {
    const unsigned head_row = kv_head * ops::kPageTokens + position % ops::kPageTokens;
    return data + int64_t{page} * (kv_heads * ops::kPageTokens * width) + head_row * width;
  }
  __device__ T* row_at(int sequence, int kv_head, unsigned position) const {
    return row(pages_of(sequence)[position / ops::kPageTokens], kv_head, position);
  }

  T* data = nullptr;
  const int32_t* table = nullptr;
  int kv_heads = 0, width = 0;
};

// Stores the keys and values of the tokens from `first` on, N values at a time.
template <class T, int N>
void store_in_cache(Device& device, const ops::PagedAttention& op, int first) {
  const CachePages<T> cache(op);
  const Matrix<T, N> k = op.k, v = op.v;
  const int32_t* starts = op.sequences.starts.data<int32_t>();
  const int32_t* positions = op.positions.data<int32_t>();
  const int sequences = op.sequences.count(), dim = op.heads.dim;
  for_each_pack<N>(
      device, op.k.rows - first, op.heads.cache_width(), [=] __device__(int row, int index) {
        const int token = first + row, head = index / cache.width, col = index % cache.width;
        const Packed<T, N> values =
            col < dim ? k.load_packed(token, head * dim + col)
                      : v.load_packed(token, head * (cache.width - dim) + col - dim);
        const int sequence = ops::sequence_of(starts, sequences, token);
        T* to = cache.row_at(sequence, head, positions[token]) + col;
        using Raw = typename Matrix<T, N>::Raw;
        *reinterpret_cast<Raw*>(to) = reinterpret_cast<const Raw&>(values);
      });
}

}  // namespace weft::cuda
