#pragma once

#include "train/trainer.h"

namespace weft {

constexpr int64_t kMostMicroBatches = 1 << 16;
constexpr int64_t kMostMicroBatchTokens = 1 << 28;  // Routed copies are counted in int32.

// One rank's bytes, found by running the real step on the dry back end.
struct MemoryPlan {
  int64_t weights = 0, gradients = 0, optimizer = 0;
  int64_t arena = 0;      // Activations, and what ZeRO holds for a moment.
  int64_t workspace = 0;  // The back end's own, and small tables.
  int64_t host = 0;       // What is offloaded. It is in none of the sums below.

  int64_t state() const { return weights + gradients + optimizer; }
  int64_t total() const { return state() + arena + workspace; }
  bool fits_host(const DeviceInfo& device) const {
    return host == 0 || host + (device.uses_host_memory ? total() : 0) <= device.host_memory;
  }

  // The most that the real run has used: all that the back end has held, less the part of the arena
  // that no step has reached. The arena is allocated whole, so what is held only repeats the plan.
  int64_t measured(const Model& model) const {
    return model.weights.backend().peak_bytes() - arena + model.arena.peak();
  }
};

// What the parameters take, and nothing else.
MemoryPlan state_memory(const Weights& weights);

MemoryPlan plan_memory(const TrainerSettings& settings, const MeshCoordinate& place,
                       const DeviceInfo& device);

// `accum` micro-batches of `rows` full rows: of zeros for dry runs, and of random tokens for
// benchmarks.
std::vector<MicroBatch> blank_batches(const TrainerSettings& settings, int64_t rows);
std::vector<MicroBatch> random_batches(const TrainerSettings& settings, int64_t rows,
                                       RandomKey key);

}  // namespace weft
