#pragma once

#include "data/batch.h"
#include "model/config.h"
#include "model/step.h"

namespace weft {

// The ids whose rows of the embedding and the head one tensor-parallel rank holds.
struct VocabularyShard {
  VocabularyShard(int64_t vocab, const MeshCoordinate& place);
  // -1 for another rank's.
  int32_t row_of(int32_t id) const { return id >= first && id < first + count ? id - first : -1; }

  int64_t first, count;
  int64_t padded;  // The same on all ranks, and a size at which products are fast.
};

// A micro-batch on the device. Each list is int32 [1, n].
struct Inputs {
  // The tokens that have a target are selected for the head. `places` gives each token's slot of
  // the KV cache and its position there; without it, positions count from each sequence's start.
  // `trained_tokens` are the embedding's under LoRA.
  struct CachePlaces {
    std::span<const int32_t> slots, positions;
  };
  Inputs(const Step& step, const ModelConfig& config, const Batch& batch, CachePlaces places = {},
         std::span<const int32_t> trained_tokens = {});
  Inputs(const Inputs&) = delete;
  Inputs& operator=(const Inputs&) = delete;

  // For each token.
  Tensor rows;          // Of this rank's embedding, or -1.
  Tensor trained_rows;  // Of the same or, under LoRA, of its trained rows; or -1.
  Tensor positions, slots;
  Tensor selection;  // Its place among the selected tokens, or -1.
  // For each selected token.
  Tensor selected, targets;
  Tensor selected_starts;  // Where each side of a preference pair begins among them.
  ops::Sequences sequences;

 private:
  std::vector<int32_t> starts_;
};

}  // namespace weft
