#pragma once

#include "core/log.h"
#include "session/worker.h"

namespace weft {

struct Evaluation {
  double loss = 0;     // The mean cross-entropy.
  int64_t tokens = 0;  // The supervised tokens that it is over.
};

// Measures a model's loss on the test split of the data. Every rank calls it, and gets the result.
Evaluation evaluate_model(JobConfig config, LogSink sink, Rendezvous* rendezvous = nullptr);

}  // namespace weft
