#pragma once

// What one rank does in a step, written down from the real trainer on the dry back end.

#include "cluster/collectives.h"
#include "cluster/work.h"
#include "train/trainer.h"

namespace weft {

// A job, as far as its speed and memory go.
struct Setup {
  TrainerSettings settings;
  Layout layout;
};

struct Cue {
  enum class Kind : uint8_t {
    kCompute,    // works[index]
    kRecompute,  // The same, for work that the model's own arithmetic doesn't count.
    kStart,      // messages[index]
    kWait,
    kSync,  // The host waits for the device.
  };
  Kind kind;
  int index = 0;
};

// The data- and tensor-parallel ranks of a stage do alike, and so do all its micro-batches but the
// last, which reduces the gradients. So one rank goes through two micro-batches.
struct Rehearsal {
  using Cues = std::vector<Cue>;
  enum class Cargo : uint8_t { kActivations, kWeights, kGradients };
  struct Message {
    Traffic traffic;
    int group;  // A group's messages go one after another.
    Cargo cargo = Cargo::kActivations;
  };
  struct Sweep {
    bool with_backward;
    Cues before;
    std::vector<Cues> passes;

    // `turn` counts the stage's own chunks.
    static size_t index_of(int turn, bool backward, bool last) {
      return 4 * turn + (backward ? 2 : 0) + (last ? 1 : 0);
    }
  };

  std::vector<Work> works;  // Each different one once.
  std::vector<Message> messages;
  std::vector<Sweep> sweeps;
  Cues after;
  Message handover{};  // To a neighbouring stage.
  int groups = 0;

  int64_t state_bytes = 0;
  int64_t kept_bytes = 0;  // By a micro-batch between its forward and its backward passes.
};

Rehearsal rehearse(const Setup& setup, int stage, const Software& software);

// For each stage, the first one whose chunks have the same kinds of layers.
std::vector<int> first_alike_stages(const Setup& setup);

}  // namespace weft
