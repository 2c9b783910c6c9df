#pragma once

// How much workspace attention takes on CUDA. The memory plan reads this too, so it needs no CUDA
// header.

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

// The largest micro-batch of a job.
struct BatchLimits {
  int64_t tokens = 0;
  int64_t longest = 0;  // Sequence.
  bool uneven = false;  // Unless all sequences have one length, a multiple of 64.
};

// Each of these holds on any GPU, and takes only the widths from `op`.
inline int64_t attention_workspace(const ops::Attention& op, const BatchLimits& limits) {
  if (!limits.uneven || op.q.dtype != DType::kBF16) return 0;
  const int64_t copies = 4 * op.q.cols + 4 * op.k.cols + 4 * op.heads.query_heads;
  return copies * round_up_to_power(limits.longest, kLeastBatchTokens);
}

inline int64_t attention_workspace(const ops::AttentionBackward& op, const BatchLimits& limits) {
  const int64_t q = op.q.cols, k = op.k.cols, statistics = 4 * op.heads.query_heads;
  if (op.q.dtype != DType::kBF16) return 4 * q * limits.tokens;  // The plain kernel's sums.
  // cuDNN sums q's gradient in fp32, and those of k and v for each query head before grouping.
  const bool grouped = op.heads.group() > 1;
  const int64_t dense = (grouped ? 8 * q : 4 * q) + statistics;
  if (!limits.uneven) return dense * limits.tokens;
  // For a ragged batch, some inputs and their gradients are also staged there.
  const bool stages_q = op.q.stride != op.grad_q.stride;
  const int64_t ragged = (stages_q ? 8 * q : 4 * op.q.stride) + (grouped ? 8 * q : 0) +
                         (grouped || stages_q ? 8 * k : 0) + statistics;
  const int64_t padded = dense + 8 * q + 8 * k + statistics;
  return std::max(ragged * round_up_to_power(limits.tokens, kLeastBatchTokens),
                  padded * round_up_to_power(limits.longest, kLeastBatchTokens));
}

}  // namespace weft::cuda
