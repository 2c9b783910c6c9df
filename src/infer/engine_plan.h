#pragma once

// An engine's sizes, and the memory that they take.

#include "model/config.h"
#include "model/lora.h"
#include "ops/backend.h"

namespace weft {

struct EngineSettings {
  int64_t context = 0;    // The most tokens of one sequence, its prompt included.
  int64_t sequences = 1;  // The most that grow side by side. More requests wait.
  // plan_engine() chooses those that are 0.
  int64_t cache_tokens = 0;  // Of all sequences together. At least `context`.
  int64_t step_tokens = 0;   // The most that one pass takes. Longer prompts go in chunks.
};

struct EnginePlan {
  EngineSettings settings;
  int64_t arena_bytes = 0;  // All that the engine takes: its cache, tables and activations.
};

struct EngineWish {
  EngineSettings settings;
  int64_t least_context = 0;  // If set, a context that doesn't fit may shrink as far as this.
  // For an engine that borrows a model: the largest arena that there is memory for. By default, it
  // is what the model's own weights leave of the device.
  std::optional<int64_t> most_arena_bytes;
  // The most that a cache of no given size may take, beyond what the least context needs.
  std::optional<int64_t> most_spare_bytes;
};

// Gives the cache room for all the sequences at their longest or, if that doesn't fit, as much as
// does. There may then be fewer sequences too. Refuses a wish that leaves no room for one.
EnginePlan plan_engine(const DeviceInfo& device, const ModelConfig& config, const Lora& lora,
                       DType precision, const EngineWish& wish);

}  // namespace weft
