#pragma once

// Plans as JSON and as timelines. docs/planning.md has the fields.

#include "cluster/planner.h"
#include "core/json.h"

namespace weft {

struct Budget {
  double tokens = 0;  // 0 if no budget was given.
  double price = 0;   // Per device-hour.
};

Json plan_json(const Plan& plan, const Machine& machine, const Budget& budget);

// For people: how far a result of plan_json() may be off, and why.
std::string describe_range(const Json& plan);

// Writes FOLDER/plan.json for `weft report`: the plans, the machine, and the first plan's passes.
void write_plan_file(const Path& folder, const std::string& model, const Json& plans,
                     const Plan& first, const Machine& machine);

// Writes each stage's simulated operations and messages, in the format of --timeline.
void write_simulated_timeline(const Path& path, const Setup& setup, const Machine& machine);

}  // namespace weft
