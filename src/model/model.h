#pragma once

#include "model/decoder.h"

namespace weft {

// A decoder, with this rank's weights for it and the memory for its activations. Its owner lends it
// to a Trainer, an Engine or both. They take turns in the arena, and each sees what the other has
// done to the weights.
struct Model {
  struct Options {
    DType precision;
    bool trainable;       // Otherwise the weights have no gradients and no fp32 copy.
    int64_t arena_bytes;  // The most that any borrower's plan asks for.
    Offload offload;
  };

  // The weights start as zeros.
  Model(Backend& backend, const Groups& groups, ModelConfig config, Lora lora, Options options)
      : decoder(std::move(config), std::move(lora), groups.place, options.trainable),
        arena(backend.allocate(options.arena_bytes), options.arena_bytes),
        weights(backend, arena, groups, options.precision, decoder.units(), options.offload) {}

  const Decoder decoder;
  Arena arena;
  Weights weights;
};

}  // namespace weft
