#pragma once

// Replays a job's traces under the real pipeline schedule, with one simulated rank for each stage.

#include "cluster/step_trace.h"
#include "train/memory_plan.h"

namespace weft {

// The time of one step. The four parts are means over the stages, and add up to the total.
struct StepTime {
  double compute = 0;
  double communication = 0;  // The part that doesn't overlap with compute.
  double bubble = 0;         // Waiting for another stage.
  double host = 0;           // Waiting for the host to give the device work.
  double flops = 0;          // Model FLOPs on all ranks, without recomputation.

  double seconds() const { return compute + communication + bubble + host; }
};

// A pass, operation or message on a stage's simulated timeline.
struct TimeSpan {
  enum class Kind : uint8_t { kForward, kBackward, kOperation, kMessage };
  Kind kind;
  int stage;
  double start, end;
  int micro_batch = 0, chunk = 0;  // Set for a pass.
  const Work* work = nullptr;      // Set for an operation.
  const StepTrace::Message* message = nullptr;
};
using SpanSink = std::function<void(const TimeSpan&)>;

class Simulation {
 public:
  // Uses only the fields of `software` that change which operations run, and none of its times.
  Simulation(Setup setup, const Software& software);

  // `machine` comes from Machine::for_job(). A step of many micro-batches is extrapolated from two
  // shorter ones, and `sink` receives the spans of the longer one.
  StepTime time(const Machine& machine, const SpanSink& sink = {}) const;

 private:
  StepTime play(const Machine& machine, int micro_batches, const SpanSink& sink) const;

  Setup setup_;
  std::vector<std::shared_ptr<const StepTrace>> stages_;
};

// The seconds that a stage needs for a step's last micro-batch.
struct Demand {
  double busy = 0;      // Forward and backward, including blocking messages of activations.
  double sharding = 0;  // The messages of weights and gradients, run back to back.
  double sharding_on_network = 0;  // How long those messages occupy the inter-node link.
};
Demand demand_of(const StepTrace& trace, const Machine& machine);

// The memory plan of the stage that needs most, or of the first that needs more than `enough`.
MemoryPlan peak_memory(const Setup& setup, const DeviceModel& device, double enough = HUGE_VAL);

}  // namespace weft
