#pragma once

#include "cluster/simulator.h"

namespace weft {

struct Plan {
  Setup setup;
  StepTime time;
  MemoryPlan memory;
};

// Predicts a setup's time and memory, whether or not it fits. `machine` comes from
// Machine::for_job(), here and below.
Plan predict(const Setup& setup, const Machine& machine, const SpanSink& sink = {});

struct Search {
  TrainerSettings settings;  // The search sets batch, accum and recompute.
  int devices = 1;
  int rows = 1;  // The global batch: rows per step, over all ranks.
  size_t count = 5;
  bool exhaustive = false;  // Simulate every candidate. The result is the same.
};

// The fastest plans that fit, best first, no two with the same dp, tp, pp and ep.
std::vector<Plan> best_plans(const Search& search, const Machine& machine);

// Like best_plans(), on the whole machine. If nothing fits, it refuses and says what would.
std::vector<Plan> require_plans(const Search& search, const Machine& whole);
// Refuses a machine that doesn't say how fast its device is in `dtype`.
void require_device(const Machine& machine, DType dtype);

// Explains how a plan differs from the best, or the best from the runner-up: "1.2 s less bubble
// than ...".
std::string why(const std::vector<Plan>& plans, size_t index);

}  // namespace weft
