#pragma once

#include <vector>

#include "parallel/layout.h"

namespace weft {

// One thing that a stage does to one micro-batch. Chunk c of the model lies on stage c % pp.
struct Action {
  enum class Kind : uint8_t {
    kCompute,
    kSend,     // Starts sending the result of this chunk's computation to the one that needs it.
    kReceive,  // Starts receiving the input of this chunk's computation.
  };
  Kind kind;
  bool backward;
  int micro_batch;
  int chunk;

  // The chunk at the other end of a transfer.
  int peer_chunk() const { return chunk + ((kind == Kind::kSend) != backward ? 1 : -1); }
};

// One stage's 1F1B order: warm-up forwards to fill the pipeline, then alternating forwards and
// backwards, then the remaining backwards.
std::vector<Action> computations(const Layout& layout, int stage, int micro_batches,
                                 bool with_backward);

// Each stage's actions in a step: 1F1B, interleaved when vpp > 1, and plain gradient accumulation
// when pp = 1. All stages start their transfers in one common order, so a transport that runs them
// one at a time can't deadlock. With vpp > 1, `micro_batches` is a multiple of pp.
std::vector<std::vector<Action>> make_schedule(const Layout& layout, int micro_batches,
                                               bool with_backward);

}  // namespace weft
