#pragma once

// The weights that a model has before its first step.

#include "train/trainer.h"

namespace weft {

// Gives each weight its stored value, or a random one where it has none.
void set_start_weights(Weights& weights, const RegionSource& stored, uint64_t seed);

// The same values on the host, for the weights that the run trains.
RegionSource start_weights(const TrainerSettings& settings, const RegionSource& stored,
                           uint64_t seed);

}  // namespace weft
