#pragma once

// Which kernels attention may run on CUDA, and how much workspace they take. The memory plan reads
// this too, so it needs no CUDA header.

#include <algorithm>
#include <bit>

#include "ops/attention.h"

namespace weft::cuda {

// Sequences of uneven lengths reach cuDNN in one of two ways. Hopper and Blackwell's server GPUs
// read them where they lie, as a ragged batch. Elsewhere they are copied, a few at a time, into a
// padded batch of a fixed size. Both are rounded up, as cuDNN compiles a plan for each size.
constexpr int64_t kLeastBatchTokens = 4096;
constexpr int64_t kLeastPaddedLength = 128;

inline int64_t round_up_to_power(int64_t number, int64_t least) {
  return static_cast<int64_t>(std::bit_ceil<uint64_t>(std::max(number, least)));
}

// Our own kernel reads 16 bytes at a time, and finds the highest score before it scales them.
inline bool flash_takes(const ops::Heads& heads) {
  return heads.dim % 8 == 0 && heads.v_dim() % 8 == 0 &&
         std::max(heads.dim, heads.v_dim()) <= 512 && heads.scale > 0;
}

// Whether cuDNN may have a plan, on some GPU. It has sinks, but on packed examples they make its
// forward several times slower. Under a window, release 9.14 gets the gradients of wide heads
// wrong.
template <class Op>
bool cudnn_takes(const Op& op) {
  const int64_t widest = op.heads.window > 0 ? 128 : 256;
  return op.heads.cap == 0 && !op.sinks && std::max(op.heads.dim, op.heads.v_dim()) <= widest;
}

// cuDNN's backward has passes over its workspace that cost the same however few keys a query sees.
inline bool has_narrow_window(const ops::Heads& heads) {
  return heads.window > 0 && heads.window <= 1024;
}

// Our backward may sum k's and v's gradients over parts of a group apart, in up to this many
// columns.
inline int64_t most_group_parts(const ops::Heads& heads) {
  constexpr int64_t kColumns = 4096;
  return std::clamp<int64_t>(kColumns / heads.cache_width(), 1, heads.group());
}

// Those sums in bf16, and two floats for each token and query head.
inline int64_t flash_workspace(const ops::Heads& heads, int64_t tokens, int64_t parts) {
  return tokens * ((parts > 1 ? 2 * parts * heads.cache_width() : 0) + 8 * heads.query_heads);
}

// On Hopper, the backward of long sequences may take one pass. It then keeps q's gradient in fp32
// too, in tiles of queries, and each sequence may add a tile.
constexpr int kOnePassKeys = 128, kOnePassQueries = 64;
constexpr int64_t kLeastOnePassLength = 256;  // The sequences' mean.

inline bool one_pass_takes(const ops::Heads& heads) {
  return (heads.dim == 64 || heads.dim == 128) && heads.v_dim() == heads.dim && heads.cap == 0 &&
         heads.window == 0;
}
constexpr int64_t one_pass_tile_bytes(int64_t dim) { return 4 * (dim + 2) * kOnePassQueries; }
inline int64_t one_pass_workspace(const ops::Heads& heads, int64_t tokens, int64_t sequences,
                                  int64_t parts) {
  return flash_workspace(heads, tokens, parts) + (tokens / kOnePassQueries + sequences) *
                                                     heads.query_heads *
                                                     one_pass_tile_bytes(heads.dim);
}

// Whether our kernel runs whatever the GPU and the sequences.
template <class Op>
bool is_always_flash(const Op& op) {
  return flash_takes(op.heads) && (!cudnn_takes(op) || has_narrow_window(op.heads));
}

// The largest micro-batch of a job.
struct BatchLimits {
  int64_t tokens = 0;
  int64_t longest = 0;  // Sequence.
  bool uneven = false;  // Unless all sequences have one length, a multiple of 64.
};

// Each of these holds on any GPU, and takes only the widths from `op`.
inline int64_t attention_workspace(const ops::Attention& op, const BatchLimits& limits) {
  if (!limits.uneven || op.q.dtype != DType::kBF16 || is_always_flash(op)) return 0;
  const int64_t copies =
      2 * (op.q.cols + op.out.cols + op.heads.cache_width()) + 4 * op.heads.query_heads;
  return copies * round_up_to_power(limits.longest, kLeastBatchTokens);
}

inline int64_t attention_workspace(const ops::AttentionBackward& op, const BatchLimits& limits) {
  const int64_t q = op.q.cols, statistics = 4 * op.heads.query_heads;
  if (op.q.dtype != DType::kBF16) return 4 * q * limits.tokens;  // The plain kernel's sums.
  const int64_t parts = most_group_parts(op.heads);
  const int64_t sequences =
      limits.tokens /
      (limits.uneven ? kLeastOnePassLength : std::max(limits.longest, kLeastOnePassLength));
  const int64_t flash = one_pass_takes(op.heads)
                            ? one_pass_workspace(op.heads, limits.tokens, sequences, parts)
                            : flash_workspace(op.heads, limits.tokens, parts);
  if (is_always_flash(op)) return flash;
  // cuDNN sums q's gradient in fp32, and those of k and v for each query head before grouping.
  const bool grouped = op.heads.group() > 1;
  const int64_t q_and_out = q + op.out.cols, k_and_v = op.heads.cache_width();
  const int64_t dense = 4 * q + (grouped ? 2 * q_and_out : 0) + statistics;
  if (!limits.uneven) return std::max(dense * limits.tokens, flash);
  // For a ragged batch, some inputs and their gradients are also staged there.
  const bool stages_q = op.q.stride != op.grad_q.stride;
  const bool stages_kv =
      grouped || stages_q || op.k.stride != op.grad_k.stride || op.v.stride != op.grad_v.stride;
  const int64_t ragged = (stages_q ? 8 * q : 4 * op.q.stride) + (grouped ? 4 * q_and_out : 0) +
                         (stages_kv ? 4 * k_and_v : 0) + statistics;
  const int64_t padded = dense + 4 * (q_and_out + k_and_v) + statistics;
  return std::max({flash, ragged * round_up_to_power(limits.tokens, kLeastBatchTokens),
                   padded * round_up_to_power(limits.longest, kLeastBatchTokens)});
}

}  // namespace weft::cuda
