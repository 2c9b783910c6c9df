#pragma once

// Plays a job's rehearsals through under the real schedule, with one rank for each stage.

#include "cluster/rehearsal.h"
#include "train/memory_plan.h"

namespace weft {

// One step. The four parts are means over the stages, and add up to its time.
struct StepTime {
  double compute = 0;
  double communication = 0;  // That which compute doesn't hide.
  double bubble = 0;         // Waiting for another stage.
  double host = 0;           // Waiting for the host to give the device work.
  double flops = 0;          // Of the model's products on all ranks, without recomputation.

  double seconds() const { return compute + communication + bubble + host; }
};

// Something that a stage did.
struct Stint {
  enum class Kind : uint8_t { kForward, kBackward, kOperation, kMessage };
  Kind kind;
  int stage;
  double start, end;
  int micro_batch = 0, chunk = 0;  // Of a pass.
  const Work* work = nullptr;      // Of an operation.
  const Rehearsal::Message* message = nullptr;
};
using StintSink = std::function<void(const Stint&)>;

class Simulation {
 public:
  // Of `software` it takes only what changes the operations, and no times.
  Simulation(Setup setup, const Software& software);

  // `machine` comes from Machine::for_job(). A step of many micro-batches is extrapolated from two
  // shorter ones, and `sink` is told of the second.
  StepTime time(const Machine& machine, const StintSink& sink = {}) const;

 private:
  StepTime play(const Machine& machine, int micro_batches, const StintSink& sink) const;

  Setup setup_;
  std::vector<std::shared_ptr<const Rehearsal>> stages_;
};

// The seconds that a step's last micro-batch asks of a stage.
struct Demand {
  double busy = 0;      // Its two passes, with nothing to wait for but messages of its activations.
  double sharding = 0;  // The messages of weights and gradients, one after another.
  double sharding_on_network = 0;  // For how long those fill the link out of the node.
};
Demand demand_of(const Rehearsal& rehearsal, const Machine& machine);

// That of the stage which needs most, or of the first that needs more than `enough`.
MemoryPlan peak_memory(const Setup& setup, const DeviceModel& device, double enough = HUGE_VAL);

}  // namespace weft
