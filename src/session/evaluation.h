#pragma once

#include "core/log.h"
#include "session/worker.h"

namespace weft {

// Means over preference pairs. A side's log-probability is the sum over its reply's tokens.
struct PairScores {
  int64_t pairs = 0;
  double accuracy = 0;            // The share whose chosen side is the likelier.
  double accuracy_per_token = 0;  // The same by the mean over tokens, which favours no length.
  double chosen_logprob = 0, rejected_logprob = 0;
};

struct Evaluation {
  double loss = 0;                  // The mean cross-entropy.
  int64_t tokens = 0;               // The supervised tokens that it is over.
  std::optional<PairScores> pairs;  // For preference pairs, in place of those two.
};

// Measures a model on the test split of the data. Every rank calls it, and gets the result.
Evaluation evaluate_model(JobConfig config, LogSink sink, Rendezvous* rendezvous = nullptr);

}  // namespace weft
