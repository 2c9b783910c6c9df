#pragma once

#include "data/batch.h"
#include "ops/arena_rows.h"
#include "parallel/layout.h"

namespace weft {

struct ModelConfig;

// The ids whose rows of the embedding and the head one tensor-parallel rank holds.
struct VocabularyShard {
  VocabularyShard(int64_t vocab, const MeshCoordinate& place);
  // -1 for another rank's.
  int32_t row_of(int32_t id) const { return id >= first && id < first + count ? id - first : -1; }

  int64_t first, count;
  int64_t padded;  // The same on all ranks, and a size at which matmuls are fast.
};

// The run of a micro-batch's tokens that one context-parallel rank has. It may begin and end within
// a sequence, and the last ranks' may be short or empty.
struct TokenShare {
  TokenShare(int64_t tokens, int rank, int ranks);

  int64_t first, count;
};

// This rank's share of a micro-batch, on the device. Each list is int32 [1, n]. The tokens that
// have a target are selected for the head.
struct Inputs {
  // For each token.
  Tensor rows;          // Of this rank's embedding, or -1.
  Tensor trained_rows;  // Of the same or, under LoRA, of its trained rows; or -1.
  Tensor positions;
  Tensor slots, adapters;  // In generation: of its recurrent state, and in a stack of adapters.
  Tensor angle_rows;       // Of the RoPE tables. They are the positions, but for LongRoPE.
  Tensor selection;        // Its place among the selected tokens, or -1.
  // For each selected token.
  Tensor selected, targets;
  // Of the whole micro-batch, for the layers that mix its tokens.
  ops::Sequences sequences;
  Tensor all_positions;
  // For each context-parallel rank and for the end, how many tokens before it have a target.
  std::vector<int64_t> supervised_starts;
};

struct InputSource {
  const Batch& batch;                       // It must outlive the inputs.
  std::span<const int32_t> trained_tokens;  // The embedding's, under LoRA.
  // For generation, and together. Without them, positions count from each sequence's start.
  std::span<const int32_t> positions, slots, adapters;  // Of each token.
  std::span<const int32_t> lengths;  // Of each sequence, of which the batch may have only a chunk.
};

// `tokens` are this rank's share of the batch.
Inputs upload_inputs(const Rows& tokens, const MeshCoordinate& place, const ModelConfig& config,
                     const InputSource& source);

}  // namespace weft
