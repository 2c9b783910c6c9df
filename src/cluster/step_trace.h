#pragma once

// A trace of one rank's step, recorded by running the real trainer on the dry back end.

#include "cluster/collectives.h"
#include "cluster/work.h"
#include "train/trainer.h"

namespace weft {

// The settings of a job that determine its speed and memory.
struct Setup {
  TrainerSettings settings;
  Layout layout;
};

struct TraceEvent {
  enum class Kind : uint8_t {
    kCompute,    // works[index]
    kRecompute,  // The same, but repeated by gradient checkpointing, so MFU doesn't count it.
    kStart,      // messages[index]
    kWait,
    kSync,  // The host waits for the device.
  };
  Kind kind;
  int index = 0;
};

// All ranks of a stage do the same work. So do all micro-batches except the first, which has no
// gradients to add to, and the last, which also reduces them. Tracing one rank through three
// micro-batches is therefore enough.
struct StepTrace {
  using Events = std::vector<TraceEvent>;
  enum class Payload : uint8_t { kActivations, kRouted, kWeights, kGradients, kOffloaded };
  struct Message {
    Traffic traffic;
    int group;  // The messages of a group run in order.
    Payload payload = Payload::kActivations;
  };
  enum class Place : uint8_t { kFirst, kMiddle, kLast };  // A step's only micro-batch is its last.
  static constexpr int kPlaces = 3;
  static Place place_of(int64_t micro_batch, int64_t count) {
    return micro_batch + 1 == count ? Place::kLast
           : micro_batch == 0       ? Place::kFirst
                                    : Place::kMiddle;
  }
  struct Sweep {
    bool with_backward;
    Events before;
    std::vector<Events> passes;

    // `turn` counts the stage's own chunks.
    static size_t index_of(int turn, bool backward, Place place) {
      return (2 * turn + (backward ? 1 : 0)) * kPlaces + static_cast<int>(place);
    }
  };

  std::vector<Work> works;  // Without duplicates.
  std::vector<Message> messages;
  std::vector<Sweep> sweeps;
  Events after;
  Message handover{};  // The transfer to a neighbouring pipeline stage.
  int groups = 0;
  Layout layout;

  int64_t state_bytes = 0;
  int64_t kept_bytes = 0;  // The activations that a micro-batch saves for its backward pass.
};

StepTrace trace_step(const Setup& setup, int stage, const Software& software);

// For each stage, the first one whose chunks have the same kinds of layers.
std::vector<int> first_alike_stages(const Setup& setup);

}  // namespace weft
