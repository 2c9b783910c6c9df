#pragma once

// Measures the machine that this runs on. It reads only local devices and files.

#include "cluster/machine.h"
#include "comm/communicator.h"
#include "ops/backend.h"

namespace weft {

struct ProbeSite {
  Backend& backend;  // The one that `world` is connected to.
  Communicator& world;
  int local_rank = 0;
  DType dtype = DType::kF32;  // The precision of the training steps that are timed.
};

// Every rank calls this. A rank is one device; links are measured where there are several.
Machine probe_machine(const ProbeSite& site);

// Opens the device `name`, measures it, and stores the results in `machine`.
void measure_device(const std::string& name, DType dtype, Machine& machine);

}  // namespace weft
